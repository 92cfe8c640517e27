"""Which axes of a grid can run in parallel and still give what running the steps in row-major order gives.

A task is the steps that agree on those axes. It must write to a region of each array that no other task touches, and
must not read what an earlier task left in scratch memory.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._core.jaxpr import ClosedJaxpr, Literal
from cotan._core.trace import eval_trace, set_current_trace
from cotan._transforms.vmap import vmap
from cotan.experimental.pallas._blocks import Blocking
from cotan.lax._call import dependent_outputs

_MOST_EXAMINED = 1 << 22  # steps for which an index map is evaluated
_MOST_AXES = 8
_CLEAN, _STALE = object(), object()

Grid = tuple[int | None, ...]  # None is a size that is known only at run time


class Region(NamedTuple):
    """The part of a written array that belongs to one task."""

    narrow: tuple[bool, ...]  # for each axis: whether that is one block, rather than all of the axis
    tiled_by: tuple[int | None, ...] | None  # if the regions tile the array in order: the grid axis along each axis


class _Footprint:
    """The blocks that the steps write to in one array."""

    def __init__(self, blocking: Blocking, grid: Grid) -> None:
        self.blocking, self.grid, rank = blocking, grid, len(grid)
        reached = [dependent_outputs(blocking.starts, [axis == n for n in range(rank)], True) for axis in range(rank)]
        self.axes = [{n for n in range(rank) if reached[n][dim] and grid[n] != 1} for dim in range(blocking.aval.ndim)]
        shape = [(size or 1) if any(n in axes for axes in self.axes) else 1 for n, size in enumerate(grid)]
        self.starts: list[np.ndarray] | None = None
        if math.prod(shape) <= _MOST_EXAMINED:
            with set_current_trace(eval_trace):
                starts = vmap(blocking.starts)(*np.indices(shape, np.int32).reshape(rank, -1))
            self.starts = [np.asarray(part).reshape(shape) for part in starts]

    def region(self, parallel: tuple[int, ...]) -> Region | None:
        """Each task's region, or None if two tasks could meet."""
        if self.starts is None:
            return None
        first_steps = tuple(slice(None) if axis in parallel else 0 for axis in range(len(self.grid)))
        starts, sizes = [part[first_steps] for part in self.starts], self.blocking.sizes
        # Blocks that start at multiples of their size are either the same or apart.
        narrow = [
            size > 0 and axes <= set(parallel) and not (part % size).any()
            for axes, part, size in zip(self.axes, starts, sizes)
        ]
        corners = sum(
            part.astype(np.int64) * math.prod(self.blocking.padded_shape[dim + 1 :])
            for dim, part in enumerate(starts)
            if narrow[dim]
        )
        shape: Any = [self.grid[axis] for axis in parallel]
        if np.size(corners) < math.prod(shape) or not np.diff(np.sort(corners, None)).all():
            return None
        ids = np.indices(shape, sparse=True)
        tiled_by: list[int | None] = []
        for part, size, length, flag in zip(starts, sizes, self.blocking.padded_shape, narrow):
            if flag and size < length:
                fitting = (n for n, i in zip(parallel, ids) if i.size * size == length and (part == i * size).all())
                tiled_by.append(next(fitting, -1))
            else:
                tiled_by.append(None)
        tiles = sorted(axis for axis in tiled_by if axis is not None) == list(parallel)
        return Region(tuple(narrow), tuple(tiled_by) if tiles else None)


def _propagate(jaxpr: ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Run a jaxpr on known scalars, `_CLEAN` values, and `_STALE` ones that depend on old scratch memory."""
    env = dict.fromkeys(jaxpr.jaxpr.constvars, _CLEAN) | dict(zip(jaxpr.invars, inputs))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if type(atom) is Literal else env[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        args, name = read(eqn.invars), eqn.primitive.name
        known = [x is not _CLEAN and x is not _STALE for x in args]
        if name == "jit":
            results = _propagate(eqn.params["jaxpr"], args)
        elif name == "cond" and known[0]:
            branches = eqn.params["branches"]
            results = _propagate(branches[min(max(int(args[0]), 0), len(branches) - 1)], args[1:])
        elif all(known) and getattr(eqn.primitive, "elementwise", False) and not eqn.primitive.multiple_results:
            results = [eqn.primitive.bind_with_trace(eval_trace, args, eqn.params)]
        else:
            results = [_STALE if any(x is _STALE for x in args) else _CLEAN] * len(eqn.outvars)
        env.update(zip(eqn.outvars, results))
    return read(jaxpr.outvars)


def _resets_scratch(step: ClosedJaxpr, grid: Grid, parallel: tuple[int, ...], scratch: Sequence[bool]) -> bool:
    """Whether a task's steps are consecutive, and its first one replaces all of the changing scratch memory unread."""
    if any(size != 1 and axis not in parallel for axis, size in enumerate(grid[: parallel[-1]])):
        return False
    ids = [_CLEAN if axis in parallel else np.int32(0) for axis in range(len(grid))]
    others = [_CLEAN] * (len(step.invars) - len(ids) - len(scratch))
    return not any(x is _STALE for x in _propagate(step, ids + others + [_STALE if x else _CLEAN for x in scratch]))


def schedule(
    step: ClosedJaxpr, grid: Grid, written: Sequence[Blocking], scratch: Sequence[bool]
) -> tuple[tuple[int, ...], tuple[Region, ...]]:
    """The parallel axes that give the most tasks, and the region of each `written` array.

    `step` takes the program ids first and the scratch memory last. `scratch` says which of that it changes.
    """
    candidates = [axis for axis, size in enumerate(grid) if size is not None and size > 1][:_MOST_AXES]
    if candidates and written and not step.effects and 0 not in grid:
        footprints = [_Footprint(blocking, grid) for blocking in written]
        subsets = [x for count in range(len(candidates), 0, -1) for x in itertools.combinations(candidates, count)]
        for parallel in sorted(subsets, key=lambda axes: -math.prod(grid[axis] or 1 for axis in axes)):
            regions = tuple(itertools.takewhile(bool, (footprint.region(parallel) for footprint in footprints)))
            if len(regions) == len(written) and (not any(scratch) or _resets_scratch(step, grid, parallel, scratch)):
                return parallel, tuple(filter(None, regions))
    return (), tuple(Region((False,) * blocking.aval.ndim, None) for blocking in written)
