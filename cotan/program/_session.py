"""`Session`: programs that arrive as bytes, run on memory that the caller owns, and fail with a numbered status."""

import contextlib
import enum
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._core.array import ArrayImpl
from cotan._core.source import add_user_line
from cotan.program._errors import WireError, WireKind
from cotan.program._running import CpuExecutor, check_elements, check_outputs_apart
from cotan.program._types import Dim, Spec
from cotan.program._wire import loads

SLOTS = 64


class Status(enum.IntEnum):
    """How a session's call ended. The numbers never change."""

    ok = 0
    invalid_program = 1
    unsupported_version = 2
    invalid_handle = 3
    invalid_buffer = 4
    too_many_programs = 5
    out_of_memory = 6
    compile_failed = 7
    launch_failed = 8


class SessionError(RuntimeError):
    """A session's call has failed. `status` is a `Status`, and `__cause__` the error behind it, if there is one."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        add_user_line(self)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.args[0])


class Handle(NamedTuple):
    """A compiled program: its slot, and how many programs had been released from that slot before it."""

    index: int  # type: ignore[assignment]
    generation: int


class Descriptor(NamedTuple):
    """The memory of one input or output, whose elements are in row-major order."""

    dtype: Any
    dims: tuple[Dim, ...]
    byte_size: int
    alignment: int


class _Entry(NamedTuple):
    executor: CpuExecutor
    inputs: tuple[Descriptor, ...]
    outputs: tuple[Descriptor, ...]


def _descriptors(specs: Sequence[Spec]) -> tuple[Descriptor, ...]:
    return tuple(Descriptor(x.dtype, x.dims, x.aval.nbytes, x.aval.storage.alignment) for x in specs)


@contextlib.contextmanager
def _failing_with(status: Status) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError):
            status = Status.out_of_memory
        elif isinstance(error, WireError) and error.kind == WireKind.UnsupportedVersion:
            status = Status.unsupported_version
        raise SessionError(status, f"{status.name}: {error}") from error


def _memory(buffer: Any, aval: Any, name: str, is_output: bool) -> np.ndarray:
    alignment = aval.storage.alignment
    if isinstance(buffer, ArrayImpl) and not is_output:
        buffer = buffer._numpy()
    array = buffer if isinstance(buffer, np.ndarray) else np.asarray(memoryview(buffer))
    # Bytes may hold anything, but any other type that differs is a mistake.
    is_mistyped = array.itemsize > 1 and array.dtype != aval.storage
    faults = {
        f"has {array.nbytes} bytes, and needs {aval.nbytes}": array.nbytes != aval.nbytes,
        f"holds {array.dtype}, and needs {aval.dtype} or plain bytes": is_mistyped,
        "is not contiguous in row-major order": not array.flags.c_contiguous,
        f"is not aligned to {alignment} bytes": array.nbytes and array.ctypes.data % alignment,
        "is read-only": is_output and not array.flags.writeable,
    }
    if fault := next((text for text, found in faults.items() if found), None):
        raise ValueError(f"{name} {fault}.")
    return array


class Session:
    """Up to 64 compiled programs. Any thread may call it, and every failure is a `SessionError`."""

    def __init__(self) -> None:
        self._entries: list[_Entry | None] = [None] * SLOTS
        self._generations = [0] * SLOTS
        self._lock = threading.RLock()

    def _free_slot(self) -> int:
        if None not in self._entries:
            raise SessionError(Status.too_many_programs, f"A session holds {SLOTS} programs. Release one first.")
        return self._entries.index(None)

    def _entry(self, handle: Any) -> _Entry:
        with self._lock:
            if isinstance(handle, Handle) and type(handle.index) is int and 0 <= handle.index < SLOTS:
                entry = self._entries[handle.index]
                if entry is not None and handle.generation == self._generations[handle.index]:
                    return entry
        raise SessionError(Status.invalid_handle, f"{handle!r:.100} was released, or is not a handle of this session.")

    def compile(self, data: bytes) -> Handle:
        """Compile what `dumps` wrote, into the lowest free slot."""
        with _failing_with(Status.invalid_program):
            program = loads(data)
            if not all(type(extent) is int for x in program.input_specs for extent in x.shape):
                raise ValueError("A session needs constant sizes. Run a program with symbolic ones by CpuExecutor.")
        self._free_slot()
        with _failing_with(Status.compile_failed):
            entry = _Entry(CpuExecutor(program), *map(_descriptors, (program.input_specs, program.output_specs)))
        with self._lock:
            index = self._free_slot()
            self._entries[index] = entry
            return Handle(index, self._generations[index])

    def inputs(self, h: Handle) -> tuple[Descriptor, ...]:
        """What each input's buffer must be like."""
        return self._entry(h).inputs

    def outputs(self, h: Handle) -> tuple[Descriptor, ...]:
        """What each output's buffer must be like."""
        return self._entry(h).outputs

    def invoke(self, h: Handle, inputs: Sequence[Any], outputs: Sequence[Any]) -> Status:
        """Run a program on arrays, or on anything else with the buffer protocol. Only the outputs are written to."""
        code, arrays = self._entry(h).executor._code_for(), []
        with _failing_with(Status.invalid_buffer):
            for kind, buffers, wanted in ("input", inputs, code.in_avals), ("output", outputs, code.out_avals):
                if len(buffers) != len(wanted):
                    raise ValueError(f"The program has {len(wanted)} {kind}s, but got {len(buffers)}.")
                pairs = enumerate(zip(buffers, wanted, strict=True))
                arrays.append([_memory(*pair, f"The {kind} {n}", kind == "output") for n, pair in pairs])
            check_outputs_apart(*arrays)
            check_elements(arrays[0], code.in_avals)
        with _failing_with(Status.launch_failed):
            code.run(*arrays)
        return Status.ok

    def release(self, h: Handle) -> None:
        """Free a program's slot. Its handle never works again."""
        with self._lock:
            self._entry(h)
            self._entries[h.index] = None
            self._generations[h.index] += 1
