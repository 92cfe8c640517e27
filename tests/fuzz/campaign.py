"""Running cases in a process of their own, so that a crash or a hang is blamed on the case, and shrinking failures."""

import gc
import multiprocessing
import signal
import traceback
from typing import NamedTuple

from cotan._backends.cpu.runtime import runtime
from fuzz.checking import Mismatch, check
from fuzz.faults import FAULTS

_MOST_TRIALS = 400


class Outcome(NamedTuple):
    kind: str  # empty if the case passed
    message: str = ""
    covered: set = frozenset()


def _serve(connection, fault, patience):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    runtime()  # from the disk cache, which cases do not use
    gc.freeze()
    if fault:
        FAULTS[fault].start()
    for case in iter(connection.recv, None):
        signal.setitimer(signal.ITIMER_PROF, patience)  # it counts CPU time, so a busy machine raises no alarm
        try:
            outcome = Outcome("", covered=check(case.function, case.arguments, case.settings))
        except Mismatch as error:
            outcome = Outcome(str(error).split(",")[0], str(error))
        except Exception as error:
            outcome = Outcome(type(error).__name__, traceback.format_exc(-3))
        connection.send(outcome)


class Worker:
    """`patience` is the seconds of CPU time that a case may take, and `fault` names one to plant."""

    def __init__(self, fault=None, patience=30):
        self.fault, self.patience, self.process = fault, patience, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["fuzz.campaign", "fuzz.cases"])
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.fault, self.patience), daemon=True)
        self.process.start()
        theirs.close()

    def run(self, case):
        if not self.process:
            self._start()
        self.connection.send(case)
        try:
            if self.connection.poll(20 * self.patience):
                return self.connection.recv()
            ended_by = signal.SIGPROF  # it waits for something, and uses no CPU time
        except EOFError:
            self.process.join()
            ended_by = -self.process.exitcode
        self.__exit__()
        if ended_by == signal.SIGPROF:
            return Outcome("hang", "The program did not finish.")
        return Outcome("crash", f"The process ended: {signal.strsignal(ended_by) if ended_by > 0 else -ended_by}.")

    def shrink(self, case, outcome):
        """The simplest case that is found to fail in the same way, and its outcome."""
        tried = []
        while len(tried) < (20 if outcome.kind == "hang" else _MOST_TRIALS):
            candidate = next((x for x in case.simpler() if x not in tried), None)
            if candidate is None:
                break
            tried.append(candidate)
            if (result := self.run(candidate)).kind == outcome.kind:
                case, outcome = candidate, result
        return case, outcome
