"""Long calls, which run on another thread while the caller's Python goes on."""

import collections
import functools
import os
import threading
from typing import Any

import numpy as np

from cotan._backends.cpu.executable import Executable
from cotan._core.array import ArrayImpl
from cotan._core.errors import JaxRuntimeError

_MOST_QUEUED = 8
_queued: collections.deque["_Job"] = collections.deque()


@functools.cache
def _worker() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1, "cotan")


class _Job:
    """One call. Whoever gets to it first runs it: the worker, or a thread that needs its result."""

    def __init__(self, executable: Executable, inputs: list[Any]) -> None:
        self.executable, self.inputs = executable, inputs
        self.promises = [_Promise(self) for _ in executable.out_avals]
        self.error: BaseException | None = None
        self.lock, self.done = threading.Lock(), False

    def finish(self) -> None:
        with self.lock:
            if not self.done:
                try:
                    for promise, value in zip(self.promises, self.executable([resolved(x) for x in self.inputs])):
                        promise.value = value
                except Exception as error:
                    self.error = error
                except BaseException:
                    self.error = JaxRuntimeError("The call that was making this array was interrupted.")
                    raise
                finally:
                    self.inputs, self.promises, self.done = [], [], True  # each array lives, and is donated, by itself


class _Promise:
    value: np.ndarray

    def __init__(self, job: _Job) -> None:
        self.job = job

    def done(self) -> bool:
        return self.job.done

    def result(self) -> np.ndarray:
        self.job.finish()
        if self.job.error is not None:
            raise self.job.error
        return self.value


def value_or_promise(x: ArrayImpl) -> Any:
    return getattr(x, "_pending", None) or x._numpy()


def resolved(x: Any) -> np.ndarray:
    return x.result() if type(x) is _Promise else x


def _run_queued(leave: int = 0) -> None:
    while len(_queued) > leave:
        try:
            job = _queued.popleft()
        except IndexError:
            return
        job.finish()


def start(executable: Executable, inputs: list[Any]) -> list[ArrayImpl]:
    """Arrays that will have a call's outputs, or raise its error when they are used."""
    _run_queued(_MOST_QUEUED)
    job = _Job(executable, inputs)
    outputs = [ArrayImpl(aval, None) for aval in executable.out_avals]
    for output, promise in zip(outputs, job.promises):
        output._pending = promise
    _queued.append(job)
    try:
        _worker().submit(_run_queued)
    except RuntimeError:  # Python is shutting down, and starts no more work on threads
        _run_queued()
    return outputs


def _stop_worker() -> None:
    if _worker.cache_info().currsize:
        _worker().shutdown()
        _worker.cache_clear()


# A child would otherwise wait for ever on a call that was running in its parent.
os.register_at_fork(before=_stop_worker)
