"""Kernels: loop nests whose bodies are lists of scalar operations, and tiled products. Equal ones compare equal."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cotan._compiler import index as ix

# Roughly the cycles that an operation takes on one vector, where that is not 1.
COSTS = {"const": 0, "bitcast": 0, "div": 5, "rem": 20, "sqrt": 6, "libm": 2, "to_bfloat16": 6, "round_away": 3}


class Op(NamedTuple):
    """A scalar operation on the results of earlier ones. Apart from the graph's elementwise operations, there are:

    - `load`, whose `attr` is (slot, index) and whose argument, if any, says whether to load at all.
    - `index`, the value of the index `attr`, and `within`, whether the index `attr[0]` is in `range(attr[1])`.
    - `argument` number `attr`, in a routine.
    """

    name: str
    dtype: str
    args: tuple[int, ...] = ()
    attr: Any = None


class Routine:
    """A long elementwise formula, such as `exp`. Its last operation gives the result."""

    def __init__(self, name: str, ops: Sequence[Op]) -> None:
        self.ops = tuple(ops)
        self.cost: int = sum(cost_of(op.name, op.attr) for op in ops if op.name != "argument")
        self._text = f"{name}#{hashlib.sha256(repr(self.ops).encode()).hexdigest()[:16]}"

    def __repr__(self) -> str:
        return self._text


def cost_of(name: str, attr: Any) -> int:
    return attr.cost if name == "routine" else COSTS.get(name, 1)


class Write(NamedTuple):
    """`slot[index] = value`, or with `combine`, `slot[index] = combine(slot[index], value)`, where `guard` holds."""

    slot: int
    position: ix.Index
    value: int
    combine: str | None = None
    guard: int | None = None
    reduces: bool = False  # whether the slot starts with nothing in it, rather than with values to keep


class Kernel(NamedTuple):
    """At each point of the loop nest, compute `ops` and then do `writes`. Slots stand for buffers."""

    extents: tuple[int, ...]
    ops: tuple[Op, ...]
    writes: tuple[Write, ...]
    slots: tuple[tuple[str, int], ...]  # element type and size

    def accesses(self) -> list[tuple[int, ix.Index]]:
        return [op.attr for op in self.ops if op.name == "load"] + [write[:2] for write in self.writes]

    def dependencies(self) -> list[int]:
        """For each operation, a bit for each axis that its value depends on."""
        masks: list[int] = []
        for op in self.ops:
            mask = 0
            for arg in op.args:
                mask |= masks[arg]
            if (position := index_in(op)) is not None:
                mask |= index_dependencies(position, masks)
            masks.append(mask)
        return masks


def index_in(op: Op) -> ix.Index | None:
    return (
        op.attr[1]
        if op.name == "load"
        else op.attr[0]
        if op.name == "within"
        else op.attr
        if op.name == "index"
        else None
    )


def index_dependencies(index: ix.Index, masks: Sequence[int]) -> int:
    mask = 0
    for atom in ix.leaves(index):
        mask |= 1 << atom.source if atom.kind == ix.AXIS else masks[atom.source]
    return mask


def stride_along(index: ix.Index, axis: int, masks: Sequence[int]) -> int | None:
    """How far an index moves with each step along an axis, or None if that is not constant."""
    stride = 0
    for term in index.terms:
        atom = term[0]
        if atom.kind == ix.AXIS:
            stride += term[1] * (atom.source == axis)
        elif index_dependencies(ix.Index((term,), 0), masks) >> axis & 1:
            return None
    return stride


class Product(NamedTuple):
    """`out[batch, row, column] = sum over k of left[batch, row, k] * right[batch, k, column]`.

    `out` is stored in order, and the columns of `right` are adjacent. The rows and k may each be several axes of
    `left`, which is how a convolution reads its windows where they lie.
    """

    dtype: str
    batch: tuple[tuple[int, int, int], ...]  # size, and strides in left and right
    rows: tuple[tuple[int, int], ...]  # size, and stride in left
    summed: tuple[tuple[int, int], ...]
    columns: int
    right_stride: int  # of k
    offsets: tuple[int, int]
    moving: bool  # whether two more offsets are given at run time
    panel: int = 0  # if not 0, `right` is stored as [batch, column // panel, k, column % panel]
    paired: bool = False  # whether each element holds two terms of 16 bits: bfloat16 for floats, and int16 for integers
    adds: bool = False  # whether to add to what `out` holds
    usual_rows: int = 0  # if not 0, the number of rows to tile for, when the real number is symbolic

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The numbers of batches, rows, columns and terms."""
        batches, rows, terms = (math.prod(axis[0] for axis in axes) for axes in (self.batch, self.rows, self.summed))
        return batches, rows, self.columns, terms
