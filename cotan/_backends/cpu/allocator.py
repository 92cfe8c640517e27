"""Memory for large arrays. It is reused, because the first touch of a fresh page costs more than most kernels."""

import collections
import contextlib
import itertools
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from cotan._core.typing import Shape

POOLED = 64 << 10  # bytes from which an array comes from here
_HUGE_PAGE = 2 << 20
_colours = itertools.count()
Block = tuple[mmap.mmap, int, int]  # memory, the offset to use in it, and the size class


def _size_class(nbytes: int) -> int:
    step = 1 << max(nbytes.bit_length() - 4, 12)
    return -(-nbytes // step) * step


def _new_block(size: int) -> Block:
    # Arrays start at different offsets in a page, or else equal positions in them would share a cache set.
    offset, huge = 64 * (next(_colours) * 5 % 64), size >= _HUGE_PAGE // 2
    try:
        memory = mmap.mmap(-1, size + 4096 + 2 * huge * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"RESOURCE_EXHAUSTED: out of memory while allocating {size} bytes.") from None
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, start, (size + _HUGE_PAGE // 2) // _HUGE_PAGE * _HUGE_PAGE)
        offset += start
    return memory, offset, size


class _Pool:
    """Keeps idle blocks, but never so many that it holds much more than has been in use at one time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a block may come back at any moment, from the garbage collector
        self.idle: dict[int, list[Block]] = collections.defaultdict(list)
        self.lent: dict[int, tuple[Any, Block]] = {}
        self.idle_bytes = self.lent_bytes = self.peak = 0
        self.most_idle = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8

    def empty(self, shape: Shape, dtype: np.dtype, nbytes: int) -> np.ndarray:
        size = _size_class(nbytes)
        with self.lock:
            if blocks := self.idle.get(size):
                block = blocks.pop()
                self.idle_bytes -= size
            else:
                self._release(max(self.peak - self.lent_bytes - size, 0) + self.peak // 4 + (16 << 20))
                block = _new_block(size)
            self.lent_bytes += size
            self.peak = max(self.peak, self.lent_bytes)
        # Every view of this array refers to it, so it dies only when the memory is free.
        array = np.ndarray(shape, dtype, block[0], block[1])
        watcher = weakref.ref(array, self._take_back)
        self.lent[id(watcher)] = watcher, block
        return array

    def _take_back(self, watcher: Any) -> None:
        block = self.lent.pop(id(watcher))[1]
        with self.lock:
            self.lent_bytes -= block[2]
            if self.idle_bytes + block[2] <= self.most_idle:
                self.idle[block[2]].append(block)
                self.idle_bytes += block[2]

    def _release(self, allowed: int) -> None:
        for size, blocks in list(self.idle.items()) if self.idle_bytes > allowed else ():
            while blocks and self.idle_bytes > allowed:
                blocks.pop()
                self.idle_bytes -= size


_pool = _Pool()
os.register_at_fork(before=_pool.lock.acquire, after_in_parent=_pool.lock.release, after_in_child=_pool.lock.release)
pooled = _pool.empty


def empty(shape: Shape, dtype: np.dtype, nbytes: int) -> np.ndarray:
    """An array of `nbytes` whose contents are arbitrary."""
    return np.empty(shape, dtype) if nbytes < POOLED else pooled(shape, dtype, nbytes)


def is_whole_allocation(array: np.ndarray) -> bool:
    """Whether no other array shares this one's memory without referring to it."""
    return array.flags.writeable and (array.base is None or type(array.base) is mmap.mmap)
