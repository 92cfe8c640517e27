"""Many processes, each with one device. Compiled code calls MPI's collectives itself, without Python in between."""

import atexit
import ctypes
import functools
import hashlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from cotan import lax
from cotan._backends.cpu import linker
from cotan._backends.cpu.target import target_for
from cotan._core import hooks
from cotan._core.array import ArrayImpl, typeof
from cotan._core.avals import ShapedArray
from cotan._core.contexts import thread_guard
from cotan._core.devices import job, join_job
from cotan._core.errors import JaxRuntimeError
from cotan._core.source import with_user_line
from cotan._parallel.exchange import COMMUNICATES, Collective
from cotan._parallel.grid import Grid
from cotan.lax._opaque import Foreign, ForeignCall

_ARGUMENTS = 12  # the most that any of the functions takes
_MAX_COUNT = 2**31 - 1
_RECEIVE = object()  # stands for the buffer that a function writes to
_SUMMED = {"i": "INT{}_T", "u": "UINT{}_T"}
_FLOATS = {"float32": "FLOAT", "float64": "DOUBLE", "complex64": "C_FLOAT_COMPLEX", "complex128": "C_DOUBLE_COMPLEX"}
_LEFT = "left the job"
_status = np.zeros(16, np.int64)  # where a receive may report; nobody reads it


def _invoke_text() -> str:
    """A foreign call passes only pointers, and MPI takes counts and handles by value, so this function sits between.

    `words` has the function's address, the position of its receive buffer, and its arguments after the send buffer.
    Every argument of MPI's travels as a whole register or stack slot does, and a C function ignores any extra ones.
    """
    lines = [
        "%function = load ptr, ptr %words",
        "%at = getelementptr i64, ptr %words, i64 1",
        "%slot = load i64, ptr %at",
    ]
    lines.append("%buffer = ptrtoint ptr %receive to i64")
    for n in range(1, _ARGUMENTS):
        lines += [
            f"%place{n} = getelementptr i64, ptr %words, i64 {n + 1}",
            f"%word{n} = load i64, ptr %place{n}",
            f"%here{n} = icmp eq i64 %slot, {n}",
            f"%argument{n} = select i1 %here{n}, i64 %buffer, i64 %word{n}",
        ]
    lines.append(f"call i32 %function(ptr %send, {', '.join(f'i64 %argument{n}' for n in range(1, _ARGUMENTS))})")
    return (
        "define void @invoke(ptr %words, ptr %send, ptr %receive) nounwind {\n" + "\n".join(lines) + "\nret void\n}\n"
    )


def _exported(address: int) -> Any:
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    return new(address, None, None)


_target = target_for("host")
_library = linker.link(linker.compile_texts([_invoke_text()], _target), _target, {}, ["invoke"])
__pyx_capi__ = {"invoke": _exported(_library["invoke"])}  # where `Foreign` looks


class _OrderedCall(ForeignCall):
    def effects(self, *avals: Any, **params: Any) -> frozenset[Any]:
        return COMMUNICATES


_ordered_call_p = _OrderedCall("foreign_call")


@functools.cache
def _communicator(ranks: tuple[int, ...]) -> Any:
    """Its members all make it at the same point, since they compile the same program."""
    made = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(ranks))
    made.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    return made


def _call(name: str, x: Any, result: Any, *arguments: Any) -> Any:
    """`MPI_name(x, *arguments)`, which fills an array of the type `result`."""
    if max(typeof(x).nbytes, result.nbytes) > _MAX_COUNT:
        raise ValueError(
            with_user_line(f"A collective on {typeof(x)} moves over 2 GB for each process. Split the array.")
        )
    function = ctypes.cast(getattr(ctypes.CDLL(MPI.__file__), f"MPI_{name}"), ctypes.c_void_p).value
    slot = next(n for n, argument in enumerate(arguments, 1) if argument is _RECEIVE)
    values: list[Any] = [
        function,
        slot,
        *[0 if each is _RECEIVE else getattr(each, "handle", each) for each in arguments],
    ]
    words = np.array([value % 2**64 for value in values] + [0] * (_ARGUMENTS + 1 - len(values)), np.uint64)
    table = ArrayImpl(ShapedArray(words.shape, words.dtype), words)
    return _ordered_call_p.bind(table, x, hooks.zeros(result), function=Foreign(__name__, "invoke"), written=(2,))[0]


def _datatype(aval: Any) -> Any:
    return getattr(
        MPI, _SUMMED[aval.kind].format(8 * aval.dtype.itemsize) if aval.kind in _SUMMED else _FLOATS[aval.dtype.name]
    )


def _gathered(x: Any, group: Any) -> Any:
    aval = typeof(x)
    stack = aval.update(shape=(group.size, *aval.shape))
    return _call("Allgather", x, stack, aval.nbytes, MPI.BYTE, _RECEIVE, aval.nbytes, MPI.BYTE, group)


def _summed(arrays: Sequence[Any], group: Any) -> list[Any]:
    """One call for all the arrays of each dtype."""
    results = {}
    for dtype in dict.fromkeys(x.dtype for x in arrays):
        same = {n: x for n, x in enumerate(arrays) if x.dtype == dtype}
        flat = lax.concatenate([lax.reshape(x, (x.size,)) for x in same.values()], 0)
        total = _call("Allreduce", flat, flat.aval, _RECEIVE, flat.size, _datatype(flat.aval), MPI.SUM, group)
        parts = lax.split(total, [x.size for x in same.values()], 0)
        results.update({n: lax.reshape(part, x.shape) for (n, x), part in zip(same.items(), parts)})
    return [results[n] for n in range(len(arrays))]


def _compare(group: Any, fingerprint: bytes, describe: Any) -> dict[int, list[str]] | None:
    """None if every member has the same fingerprint, and otherwise each one's description."""
    if thread_guard.owner not in (None, threading.get_ident()):
        raise RuntimeError(
            with_user_line(
                f"The thread guard is on, but thread {threading.current_thread().name} began an operation across "
                "processes. Make all such calls from the thread that set it, so that the processes keep one order."
            )
        )
    found = bytearray(len(fingerprint) * group.size)
    group.Allgather(fingerprint, found)
    return None if found == fingerprint * group.size else dict(group.allgather((job.index, describe())))


def poll(ranks: Sequence[int], place: str, answer: bool, *, patient: bool = False) -> dict[int, bool]:
    """Wait for some processes to reach `place`, and give the answer of each that has not left the job.

    It is an error if one is elsewhere, unless `patient`: then that one gets the error, and is waited for.
    """
    group, ours = _communicator(tuple(sorted(ranks))), [f"reached {place}", str(answer)]
    while True:
        found = _compare(group, hashlib.sha256(repr(ours).encode()).digest(), lambda: ours)
        present = {rank: lines for rank, lines in (found or dict.fromkeys(ranks, ours)).items() if lines != [_LEFT]}
        elsewhere = [rank for rank, lines in present.items() if lines[0] != ours[0]]
        if not elsewhere:
            return {rank: lines[1] == "True" for rank, lines in present.items()}
        if not patient:
            raise _mismatch(ours, elsewhere[0], present[elsewhere[0]])


def _mismatch(ours: list[str], rank: int, theirs: list[str]) -> JaxRuntimeError:
    here, there = next(pair for pair in itertools.zip_longest(ours, theirs, fillvalue="nothing") if len(set(pair)) > 1)
    return JaxRuntimeError(
        with_user_line(
            f"The processes are running different programs: where process {job.index} has {here}, process {rank} "
            f"has {there}. Every process of a mesh must make the same calls, on arrays of the same types."
        )
    )


class MpiTransport:
    """Carries out collectives between processes."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.ranks = grid, [device.process_index for device in grid.devices or ()]

    def __repr__(self) -> str:
        return "mpi"

    def bind(self, collective: Collective, args: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
        members = self.grid.group(self.ranks.index(job.index), collective.axes, collective.groups)
        group = _communicator(tuple(self.ranks[position] for position in members))
        kind, how, x, result = collective.kind, collective.how, args[0], avals[0]
        if kind == "all-reduce" and how == "sum":
            return _summed(args, group)
        if kind == "all-reduce":  # MPI's own maximum does not keep NaNs
            return [getattr(lax, f"reduce_{how}")(_gathered(each, group), (0,)) for each in args]
        if kind == "all-gather":
            return [_gathered(x, group)]
        if kind == "reduce-scatter":
            return [_call("Reduce_scatter_block", x, result, _RECEIVE, result.size, _datatype(result), MPI.SUM, group)]
        if kind == "all-to-all":
            part = result.nbytes // group.size, MPI.BYTE
            return [_call("Alltoall", x, result, *part, _RECEIVE, *part, group)]
        receiver = dict(how).get(group.rank, MPI.PROC_NULL)
        sender = {to: source for source, to in how}.get(group.rank, MPI.PROC_NULL)
        size = result.nbytes, MPI.BYTE
        return [
            _call("Sendrecv", x, result, *size, receiver, 0, _RECEIVE, *size, sender, 0, group, _status.ctypes.data)
        ]

    def agree(self, program: Any) -> None:
        """Check that the other processes are about to run this program too. If they were not, all would hang."""
        found = _compare(_communicator(tuple(sorted(self.ranks))), program.fingerprint, program.outline)
        if found is not None:
            ours = found[job.index]
            raise _mismatch(ours, *next((rank, lines) for rank, lines in found.items() if lines != ours))


def _abort_on_error(previous: Any, *error: Any) -> None:
    previous(*error)
    sys.stdout.flush()
    print(f"Process {job.index} of {job.processes} failed, so the whole job is ended.", file=sys.stderr, flush=True)
    time.sleep(1)  # an abort makes the launcher drop whatever output it has not yet passed on
    MPI.COMM_WORLD.Abort(1)
    os._exit(1)  # under Slurm the abort returns, and the kill comes later


def start() -> None:
    world = MPI.COMM_WORLD
    join_job(world.rank, world.size)
    if world.size > 1:
        _communicator(tuple(range(world.size)))
        sys.excepthook = functools.partial(_abort_on_error, sys.excepthook)
        atexit.register(stop)


def stop() -> None:
    """Leave the job. A process that is waiting for this one to run a program gets an error."""
    if job.processes > 1:
        atexit.unregister(stop)
        with thread_guard(False):
            while _compare(_communicator(tuple(range(job.processes))), hashlib.sha256().digest(), lambda: [_LEFT]):
                pass  # the others may go on without this one, and ask again
        join_job(0, 1)
