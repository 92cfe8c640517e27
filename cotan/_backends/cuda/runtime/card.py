"""One GPU: its context, its streams and its memory.

All computation goes to one stream, so memory that is freed may be used again at once. Finalisers can run on any thread
and in the middle of anything, so they call no driver: they leave a note, which the next `with card` acts on.
"""

import collections
import gc
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from cotan._backends.cuda.plan import ALIGNMENT
from cotan._backends.cuda.runtime.driver import Status, check, cu
from cotan._core.errors import JaxRuntimeError
from cotan._core.source import with_user_line

_OWN_STREAM = 1 << 16  # bytes from which a copy from the host does not wait for the computations before it
_KEPT = 512  # modules and library plans
_DEFAULT_FRACTION = 0.75


def _memory_settings() -> tuple[bool, float | None, bool]:
    """From JAX's variables: whether to preallocate, the share of memory to use, and whether to keep what is freed."""
    keeps = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() != "platform"
    preallocate = keeps and os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() not in ("false", "0", "")
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            if not text.strip().replace(".", "", 1).isdecimal() or not 0 < float(text) <= 1:
                raise ValueError(f"The environment variable {name} must be above 0 and at most 1, got {text!r}.")
            return preallocate, float(text), keeps
    return preallocate, _DEFAULT_FRACTION if preallocate else None, keeps


def _readable(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"


class Event:
    """The point that a stream has been given work up to."""

    __slots__ = ("card", "handle")

    def __init__(self, card: "Card", stream: Any) -> None:
        spare = card.spare_events
        self.handle = spare.pop() if spare else check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.card = card
        check(cu.cuEventRecord(self.handle, stream))

    def has_passed(self) -> bool:
        result = cu.cuEventQuery(self.handle)
        return result[0] != Status.CUDA_ERROR_NOT_READY and check(result) == ()

    def __del__(self) -> None:
        if hasattr(self, "card"):
            self.card.spare_events.append(self.handle)


class Buffer:
    """Device memory, whose elements are there once `ready` has passed. If it has an `owner`, it is not the pool's."""

    __slots__ = ("card", "address", "nbytes", "owner", "ready")
    ready: Event

    def __init__(self, card: "Card", address: int, nbytes: int, owner: Any = None) -> None:
        self.card, self.address, self.nbytes, self.owner = card, address, nbytes, owner

    def __del__(self) -> None:
        self.card.freed.append((self.address, self.nbytes, self.owner))


class Owned:
    """Something that queued work may still need. Once it is dropped and that work is done, `destroy(handle)` is run."""

    def __init__(self, card: "Card", handle: Any, destroy: Callable[[Any], Any]) -> None:
        self.card, self.handle, self.destroy = card, handle, destroy

    def __del__(self) -> None:
        self.card.retired.append((self.destroy, self.handle))


class _Current:
    """A context in which this thread's calls go to one GPU. Other libraries' choice is put back afterwards."""

    def __init__(self, context: Any) -> None:
        self.context = context

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self.context))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()


class Card:
    """A GPU that is in use. Work is queued, and memory is allocated, only inside `with card`."""

    def __init__(self, ordinal: int, capability: int) -> None:
        preallocate, fraction, keeps = _memory_settings()
        self._device = device = check(cu.cuDeviceGet(ordinal))
        self.ordinal, self.capability = ordinal, capability
        self.context = check(cu.cuDevicePrimaryCtxRetain(device))
        self.current, self.lock = _Current(self.context), threading.Lock()
        self.spare_events: list[Any] = []
        self.freed: collections.deque[tuple[int, int, Any]] = collections.deque()
        self.retired: collections.deque[tuple[Callable[[Any], Any], Any]] = collections.deque()
        self.handles: dict[Any, Any] = {}  # the libraries' own, by library
        self._needed: collections.deque[tuple[Event, Any]] = collections.deque()
        self._recent: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._arena: Buffer | None = None
        self._in_use = self._peak = self._largest = self._count = 0
        self._limit = int(check(cu.cuDeviceTotalMem(device)) * (fraction or 1))
        self._reserved = self._limit if preallocate else 0
        with self.current:
            streams = [check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)) for _ in range(4)]
            self.stream, self.capture_stream, self._upload_stream, self._download_stream = streams
            self._pool = self._make_pool(keeps)
            if preallocate:
                check(cu.cuMemFreeAsync(self._from_pool(self._limit, self.stream), self.stream))
                check(cu.cuStreamSynchronize(self.stream))

    def _make_pool(self, keeps: bool) -> Any:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = check(cu.cuMemPoolCreate(properties))
        if keeps:  # or else the pool shrinks at each synchronisation
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            check(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(2**64 - 1)))
        return pool

    def share_with(self, peer: "Card") -> None:
        """Let another GPU's kernels reach this pool, if the hardware allows. NCCL takes that for granted."""
        if peer is not self and check(cu.cuDeviceCanAccessPeer(peer._device, self._device)):
            access = cu.CUmemAccessDesc()
            access.location.type, access.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, peer.ordinal
            access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            check(cu.cuMemPoolSetAccess(self._pool, [access], 1))

    def __enter__(self) -> None:
        self.lock.acquire()
        try:
            check(cu.cuCtxPushCurrent(self.context))
        except BaseException:
            self.lock.release()
            raise
        try:
            self._tidy()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()
        self.lock.release()

    def _tidy(self) -> None:
        while self._needed and self._needed[0][0].has_passed():
            self._needed.popleft()
        if count := len(self.retired):
            check(cu.cuStreamSynchronize(self.stream))
            for _ in range(count):
                destroy, handle = self.retired.popleft()
                destroy(handle)
            del handle  # it may be a buffer that was lent, which is now free
        while self.freed:
            address, nbytes, owner = self.freed.popleft()
            if owner is None:
                self._in_use -= nbytes
                check(cu.cuMemFreeAsync(address, self.stream))
            else:
                self._needed.append((Event(self, self.stream), owner))

    def remembered(self, key: Any, make: Callable[[], Any]) -> Any:
        """`make()`, or its result for an equal key if that was used lately."""
        if key not in self._recent:
            self._recent[key] = make()
            if len(self._recent) > _KEPT:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key]

    def _from_pool(self, nbytes: int, stream: Any) -> int:
        for last_try in (False, True):
            if self._in_use + nbytes <= self._limit:
                result = cu.cuMemAllocFromPoolAsync(nbytes, self._pool, stream)
                if result[0] != Status.CUDA_ERROR_OUT_OF_MEMORY:
                    return int(check(result))
            if not last_try:  # give back what is idle, so that the pool can join its gaps
                self._arena = None
                gc.collect()
                check(cu.cuStreamSynchronize(self.stream))
                self._tidy()
                check(cu.cuStreamSynchronize(self.stream))
                check(cu.cuMemPoolTrimTo(self._pool, self._reserved))
        raise JaxRuntimeError(
            with_user_line(
                f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {_readable(nbytes)}. This process has "
                f"{_readable(self._in_use)} in use on cuda:{self.ordinal} and may use {_readable(self._limit)}; the "
                f"GPU has {_readable(check(cu.cuMemGetInfo())[0])} free. Use a smaller batch, donate_argnums or "
                "checkpoint, delete arrays that are not needed, or change XLA_PYTHON_CLIENT_MEM_FRACTION."
            )
        )

    def allocate(self, nbytes: int, stream: Any = None) -> Buffer:
        nbytes = max(nbytes + -nbytes % ALIGNMENT, ALIGNMENT)
        buffer = Buffer(self, self._from_pool(nbytes, self.stream if stream is None else stream), nbytes)
        self._in_use += nbytes
        self._count += 1
        self._peak, self._largest = max(self._peak, self._in_use), max(self._largest, nbytes)
        return buffer

    def arena(self, nbytes: int) -> Buffer:
        """Room for a program's temporaries. Programs take turns, so they share it, and its address seldom changes."""
        if self._arena is None or self._arena.nbytes < nbytes:
            self._arena = None
            self._tidy()
            self._arena = self.allocate(nbytes)
        return self._arena

    def write(self, address: int, value: np.ndarray, stream: Any) -> Event:
        """Start a copy from the host."""
        if value.nbytes:
            check(cu.cuMemcpyHtoDAsync(address, value.ctypes.data, value.nbytes, stream))
        self._needed.append((done := Event(self, stream), value))
        return done

    def read(self, address: int, shape: tuple[int, ...], dtype: Any, stream: Any) -> np.ndarray:
        value = np.empty(shape, dtype)
        if value.nbytes:
            check(cu.cuMemcpyDtoHAsync(value.ctypes.data, address, value.nbytes, stream))
        check(cu.cuStreamSynchronize(stream))
        return value

    def upload(self, value: np.ndarray) -> Buffer:
        stream = self._upload_stream if value.nbytes >= _OWN_STREAM else self.stream
        buffer = self.allocate(value.nbytes, stream)
        buffer.ready = self.write(buffer.address, value, stream)
        if stream is not self.stream:
            check(cu.cuStreamWaitEvent(self.stream, buffer.ready.handle, 0))
        return buffer

    def download(self, buffer: Buffer, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """The elements. This waits for them alone, and not for later work; so it needs only `card.current`."""
        check(cu.cuEventSynchronize(buffer.ready.handle))
        return self.read(buffer.address, shape, dtype, self._download_stream)

    def copy(self, source: Buffer, nbytes: int) -> Buffer:
        """A copy of a buffer on this GPU or another."""
        buffer = self.allocate(nbytes)
        if nbytes and source.card is self:
            check(cu.cuMemcpyDtoDAsync(buffer.address, source.address, nbytes, self.stream))
        elif nbytes:
            check(cu.cuStreamWaitEvent(self.stream, source.ready.handle, 0))
            ends = buffer.address, self.context, source.address, source.card.context
            check(cu.cuMemcpyPeerAsync(*ends, nbytes, self.stream))
        buffer.ready = Event(self, self.stream)
        if source.card is not self:
            self._needed.append((buffer.ready, source))
        return buffer

    def memory_stats(self) -> dict[str, int]:
        attribute = cu.CUmemPool_attribute
        held, peak_held = (
            int(check(cu.cuMemPoolGetAttribute(self._pool, which)))
            for which in (attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
        )
        return {
            "num_allocs": self._count,
            "bytes_in_use": self._in_use,
            "peak_bytes_in_use": self._peak,
            "largest_alloc_size": self._largest,
            "bytes_limit": self._limit,
            "pool_bytes": held,
            "peak_pool_bytes": peak_held,
        }
