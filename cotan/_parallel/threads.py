"""The devices of one process: a thread for each, and collectives as messages between them."""

import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from cotan._backends.cpu.runtime import caller
from cotan._core.config import settings
from cotan._core.errors import JaxRuntimeError
from cotan._core.primitive import quietly
from cotan._parallel.exchange import COMMUNICATES, Collective
from cotan._parallel.grid import Grid
from cotan.lax._opaque import host_call_p

_REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_device = threading.local()  # `position`, and the `mail` of the call that is running: mail[receiver][sender]


class _LeftAlone(JaxRuntimeError):
    """A device waited for one that went another way. That one's own error, if it has one, is the cause."""


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # Devices wait for each other, so none may wait for a thread.
    return ThreadPoolExecutor(sys.maxsize, "cotan-device")


os.register_at_fork(after_in_child=_pool.cache_clear)


def _combined(reduction: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    # Every device goes in the same order, so that replicas stay equal bit for bit.
    return quietly(functools.reduce, _REDUCTIONS[reduction], parts)


class _Meeting:
    """One collective in a program. Each device calls it with its own operands."""

    def __init__(self, grid: Grid, collective: Collective) -> None:
        self.collective = collective
        self.group = functools.cache(lambda position: grid.group(position, collective.axes, collective.groups))

    def _receive(self, sender: int) -> Any:
        collective, payload = _device.mail[_device.position][sender].get()
        if collective != self.collective:
            raise _LeftAlone(
                f"Device {_device.position} reached a collective ({self.collective.kind}) that device {sender} did "
                "not. A collective inside a cond or a while_loop needs a condition on which its devices agree."
            )
        return payload

    def _send(self, receiver: int, payload: Any) -> None:
        _device.mail[receiver][_device.position].put((self.collective, payload))

    def __call__(self, *values: np.ndarray) -> list[np.ndarray]:
        kind, how, group = self.collective.kind, self.collective.how, self.group(_device.position)
        me = group.index(_device.position)
        if kind == "collective-permute":
            for receiver in (receiver for sender, receiver in how if sender == me):
                self._send(group[receiver], values[0])
            arrived = [self._receive(group[sender]) for sender, receiver in how if receiver == me]
            return arrived or [np.zeros_like(values[0])]
        for member in group:
            self._send(member, values)
        columns = list(zip(*map(self._receive, group)))
        if kind in ("reduce-scatter", "all-to-all"):
            columns = [tuple(x[me, ...] for x in column) for column in columns]
        return [_combined(how, column) if how else np.stack(column) for column in columns]


class ThreadTransport:
    """Carries out collectives between the devices of one process."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def __repr__(self) -> str:
        return "threads"

    def bind(self, collective: Collective, args: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
        meeting = _Meeting(self.grid, collective)
        return host_call_p.bind(*args, function=meeting, result_avals=tuple(avals), call_effects=COMMUNICATES)


def run_together(count: int, work: Callable[[int], Any]) -> list[Any]:
    """`work(position)` for each of `count` devices, all at the same time."""
    mail: list[list[Any]] = [[queue.SimpleQueue() for _ in range(count)] for _ in range(count)]
    overrides, abandoned = dict(vars(settings)), threading.Event()

    def run(position: int) -> Any:
        outer = dict(vars(_device))  # a callback may start a call of its own
        _device.position, _device.mail = position, mail
        if position:
            vars(settings).update(overrides)
            caller.abandoned = abandoned
        try:
            return work(position)
        finally:
            for inbox in mail:
                inbox[position].put((None, None))
            vars(_device).clear()
            vars(_device).update(outer)
            if position:
                vars(settings).clear()

    try:
        others = [_pool().submit(run, position) for position in range(1, count)]
        return [run(0), *[future.result() for future in others]]
    except _LeftAlone as error:
        errors = [future.exception() for future in others]
        raise next((cause for cause in errors if cause and not isinstance(cause, _LeftAlone)), error) from None
    finally:
        abandoned.set()  # after Ctrl-C or an error, this stops the other devices' loops
