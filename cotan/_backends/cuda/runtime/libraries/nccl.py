"""The collectives of a mesh of GPUs, by NCCL. All but sums move plain bytes."""

import ctypes
import enum
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends.cuda.runtime.card import Card
from cotan._backends.cuda.runtime.driver import check, cu
from cotan._backends.cuda.runtime.libraries.binding import Call, Library, routine
from cotan._core.array import typeof

library = Library(
    "nccl",
    {
        "ncclCommInitAll": "pip",
        "ncclAllReduce": "ppziipp",
        "ncclReduceScatter": "ppziipp",
        "ncclAllGather": "ppzipp",
        "ncclAlltoAll": "ppzipp",
        "ncclSend": "pziipp",
        "ncclRecv": "pziipp",
        "ncclGroupStart": "",
        "ncclGroupEnd": "",
    },
)


class C(enum.IntEnum):
    ncclSum = 0
    ncclInt8 = 0
    ncclUint8 = 1
    ncclInt32 = 2
    ncclUint32 = 3
    ncclInt64 = 4
    ncclUint64 = 5
    ncclFloat32 = 7
    ncclFloat64 = 8


Groups = tuple[tuple[int, ...], ...]  # of positions in the mesh


def _moved(kind: str, groups: Groups, x: Any, shape: tuple[int, ...], pairs: Any = ()) -> Any:
    aval = typeof(x)
    nbytes = aval.nbytes // len(groups[0]) if kind == "all-to-all" else aval.nbytes
    if not nbytes:
        return lax.full(shape, 0, aval.dtype)
    return routine("collective", (kind, groups, nbytes, int(C.ncclUint8), pairs), [x], (shape, aval.dtype))[0]


def _summed(kind: str, groups: Groups, x: Any, shape: tuple[int, ...]) -> Any:
    aval = typeof(x)
    if aval.kind == "c":
        return lax.complex(*(_summed(kind, groups, part(x), shape) for part in (lax.real, lax.imag)))
    if f"nccl{aval.dtype.name.title()}" not in C.__members__:  # a narrow integer wraps round in the same way
        wide = _summed(kind, groups, lax.convert_element_type(x, np.int32), shape)
        return lax.convert_element_type(wide, aval.dtype)
    if not aval.size:
        return lax.full(shape, 0, aval.dtype)
    options = kind, groups, int(np.prod(shape)), int(C[f"nccl{aval.dtype.name.title()}"]), ()
    return routine("collective", options, [x], (shape, aval.dtype))[0]


def _all_summed(groups: Groups, arrays: Sequence[Any]) -> list[Any]:
    """One call for all the arrays of each dtype."""
    results = {}
    for dtype in dict.fromkeys(typeof(x).dtype for x in arrays):
        same = {n: x for n, x in enumerate(arrays) if typeof(x).dtype == dtype}
        sizes = [typeof(x).size for x in same.values()]
        flat = lax.concatenate([lax.reshape(x, (size,)) for x, size in zip(same.values(), sizes)], 0)
        for (n, x), part in zip(same.items(), lax.split(_summed("all-reduce", groups, flat, flat.shape), sizes, 0)):
            results[n] = lax.reshape(part, typeof(x).shape)
    return [results[n] for n in range(len(arrays))]


def exchange(*args: Any, collective: Any, transport: Any) -> list[Any]:
    kind, how, grid, shape = collective.kind, collective.how, transport.grid, typeof(args[0]).shape
    lines = (tuple(map(int, grid.group(position, collective.axes, collective.groups))) for position in range(grid.size))
    groups = tuple(dict.fromkeys(lines))

    def gathered(x: Any) -> Any:
        return _moved("all-gather", groups, x, (collective.size, *typeof(x).shape))

    if kind == "all-reduce" and how == "sum":
        return _all_summed(groups, args)
    if kind == "all-reduce":  # NCCL's own maximum does not keep NaNs
        return [getattr(lax, f"reduce_{how}")(gathered(x), (0,)) for x in args]
    if kind == "reduce-scatter":
        return [_summed(kind, groups, args[0], shape[1:])]
    if kind == "all-gather":
        return [gathered(args[0])]
    return [_moved(kind, groups, args[0], shape, tuple((int(a), int(b)) for a, b in how or ()))]


class Member:
    """One GPU of a mesh. `communicators` has, for each list of GPUs that has met, the communicator of each."""

    def __init__(self, cards: Sequence[Card], position: int, communicators: dict[tuple[int, ...], list[int]]) -> None:
        self.cards, self.position, self.communicators = cards, position, communicators

    def _communicator(self, group: tuple[int, ...]) -> int:
        ordinals = tuple(self.cards[position].ordinal for position in group)
        if ordinals not in self.communicators:
            for position, peer in itertools.permutations(group, 2):
                self.cards[position].share_with(self.cards[peer])
            made = (ctypes.c_void_p * len(group))()
            library.ncclCommInitAll(made, len(group), (ctypes.c_int * len(group))(*ordinals))
            self.communicators[ordinals] = list(made)
        return self.communicators[ordinals][group.index(self.position)]

    def prepare(self, kind: str, groups: Groups, count: int, datatype: int, pairs: Sequence[tuple[int, int]]) -> Call:
        group = next(group for group in groups if self.position in group)
        communicator, rank = self._communicator(group), group.index(self.position)
        receivers, senders = (
            [to for source, to in pairs if source == rank],
            [source for source, to in pairs if to == rank],
        )

        def run(pointers: list[int], workspace: int, stream: int) -> None:
            if kind in ("all-reduce", "reduce-scatter"):
                add = library.ncclAllReduce if kind == "all-reduce" else library.ncclReduceScatter
                add(*pointers, count, datatype, C.ncclSum, communicator, stream)
            elif kind in ("all-gather", "all-to-all"):
                move = library.ncclAllGather if kind == "all-gather" else library.ncclAlltoAll
                move(*pointers, count, datatype, communicator, stream)
            else:
                library.ncclGroupStart()
                for receiver in receivers:
                    library.ncclSend(pointers[0], count, datatype, receiver, communicator, stream)
                for sender in senders:
                    library.ncclRecv(pointers[1], count, datatype, sender, communicator, stream)
                library.ncclGroupEnd()
                if not senders:
                    check(cu.cuMemsetD8Async(pointers[1], 0, count, stream))

        return Call(run, capturable=False)
