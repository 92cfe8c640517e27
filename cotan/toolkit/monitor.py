"""How much memory this process's arrays take on each device."""

import collections
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Self, TextIO

import cotan
from cotan._core.source import with_user_line

__all__ = ["Tracker", "get_capacity_matrix", "get_memory_information", "initialise_tracking", "run"]

Matrix = dict[str, dict[str, int]]
_HISTORY = 10_000  # samples that a tracker keeps


def _array_bytes() -> collections.Counter[cotan.Device]:
    used = collections.Counter[cotan.Device]()
    for array in cotan.live_arrays():
        sharding = array.sharding
        for device in sharding.addressable_devices:
            used[device] += math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize
    return used


def get_capacity_matrix() -> Matrix:
    """For each local device, the bytes `used` and its `capacity`.

    An accelerator reports its allocator's figures. A CPU device counts its live arrays against the machine's memory.
    """
    reported = {device: device.memory_stats() for device in cotan.local_devices()}
    counted = collections.Counter() if all(reported.values()) else _array_bytes()
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        str(device): {"used": stats["bytes_in_use"], "capacity": stats["bytes_limit"]}
        if stats
        else {"used": counted[device], "capacity": machine}
        for device, stats in reported.items()
    }


def _described(matrix: Matrix) -> str:
    rows = [(device, row["used"] / 2**20, row["capacity"] / 2**20) for device, row in matrix.items()]
    return "\n".join(f"{name}: {used:,.1f} MiB of {most:,.0f} MiB ({used / most:.1%})" for name, used, most in rows)


def get_memory_information() -> str:
    """`get_capacity_matrix` as text, a line for each device."""
    return _described(get_capacity_matrix())


class Tracker:
    """A thread that samples the devices' memory until `stop`, or the end of a `with` block.

    `samples` has the latest `(time.time(), matrix)` pairs, and `peak` the most bytes seen in use on each device.
    """

    def __init__(self, interval: float, on_sample: Callable[[Matrix], None] | None = None) -> None:
        if not interval > 0:
            raise ValueError(with_user_line(f"The interval must be a positive number of seconds, got {interval}."))
        self.samples: collections.deque[tuple[float, Matrix]] = collections.deque(maxlen=_HISTORY)
        self.peak: dict[str, int] = {}
        self._on_sample, self._stopped = on_sample, threading.Event()
        self._sample()
        self._thread = threading.Thread(target=self._watch, args=(interval,), name="cotan-monitor", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        matrix = get_capacity_matrix()
        self.peak = {device: max(row["used"], self.peak.get(device, 0)) for device, row in matrix.items()}
        self.samples.append((time.time(), matrix))
        if self._on_sample is not None:
            self._on_sample(matrix)

    def _watch(self, interval: float) -> None:
        while not self._stopped.wait(interval):
            self._sample()
        self._sample()

    def stop(self) -> None:
        """Take a last sample, and wait for the thread to end."""
        self._stopped.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def initialise_tracking(interval: float = 1.0) -> Tracker:
    """Start sampling every `interval` seconds. Each tracker keeps its own samples, in memory."""
    return Tracker(interval)


def run(interval: float = 1.0, stream: TextIO | None = None) -> Tracker:
    """Start a live view on `stream`, by default standard error. It prints whenever the figures change."""
    output, shown = stream or sys.stderr, ""

    def show(matrix: Matrix) -> None:
        nonlocal shown
        text = _described(matrix)
        if text != shown:
            print(shown := text, file=output, flush=True)

    return Tracker(interval, show)
