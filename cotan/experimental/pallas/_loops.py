"""The `pallas_call` primitive, which becomes a parallel map over tasks and, in each, loops that update in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes, hooks
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr, all_equations
from cotan._core.lists import merge, partition, split_list
from cotan.experimental.pallas._blocks import Blocking
from cotan.experimental.pallas._schedule import Grid, Region
from cotan.interpreters import ad
from cotan.lax._builtin import Builtin

_ELEMENTS_AT_ONCE = 1 << 26  # of any one value, over the tasks that an accelerator runs together
Fill = Callable[[ShapedArray], Any]


class GridMapping(NamedTuple):
    """How the operands meet the kernel. They are the grid's unknown sizes, what the kernel closes over, and the inputs.

    The kernel's jaxpr takes the program ids, the same unknown sizes and closure, a block of each input and output, and
    the scratch memory. It gives the new value of each of those last three that is `written`.
    """

    grid: Grid
    blockings: tuple[Blocking, ...]  # of the inputs and then the outputs
    aliases: tuple[int | None, ...]  # for each output, the input that it starts as
    scratch: tuple[ShapedArray, ...]
    written: tuple[bool, ...]
    parallel: tuple[int, ...]
    regions: tuple[Region, ...]  # of the written inputs and outputs

    def __repr__(self) -> str:
        return f"GridMapping(grid={self.grid}, parallel={self.parallel}, blocks={[x.sizes for x in self.blockings]})"


def unwritten(aval: Any) -> Any:
    """What memory holds before it is written: a value that makes reading it show."""
    if aval.kind not in "fci":
        return hooks.zeros(aval)
    return lax.full(aval.shape, dtypes.iinfo(aval.dtype).min if aval.kind == "i" else math.nan, aval.dtype)


def _padded(x: Any, blocking: Blocking, fill: Fill) -> Any:
    if x is None:
        return fill(blocking.aval.update(shape=blocking.padded_shape))
    if blocking.padded_shape == blocking.aval.shape:
        return x
    return lax.pad(x, fill(blocking.aval.update(shape=())), [(*extra, 0) for extra in blocking.padding])


def _window(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    return x if x.shape == tuple(sizes) else lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def _only(starts: Sequence[Any], kept: Sequence[bool]) -> list[Any]:
    return [start if flag else np.int32(0) for start, flag in zip(starts, kept)]


class _Run:
    """One call's arrays, padded, and the loops over them."""

    def __init__(self, args: Sequence[Any], jaxpr: ClosedJaxpr, mapping: GridMapping, fill: Fill) -> None:
        self.jaxpr, self.mapping, self.fill = jaxpr, mapping, fill
        self.closure, inputs = split_list(args, len(args) - len(mapping.blockings) + len(mapping.aliases))
        unknown = iter(self.closure)
        self.sizes = [next(unknown) if size is None else np.int32(size) for size in mapping.grid]
        arrays = inputs + [None if source is None else inputs[source] for source in mapping.aliases]
        self.written = mapping.written[: len(arrays)]
        self.sources, self.targets = partition(
            self.written, [_padded(*each, fill) for each in zip(arrays, mapping.blockings)]
        )
        self.read_blocks, self.written_blocks = partition(self.written, mapping.blockings)

    def _step(self, ids: list[Any], state: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        mapping, (regions, scratch) = self.mapping, state
        corners = [
            _only(blocking.starts(*ids), [not flag for flag in region.narrow])
            for blocking, region in zip(self.written_blocks, mapping.regions)
        ]
        starts = merge(self.written, [blocking.starts(*ids) for blocking in self.read_blocks], corners)
        blocks = [
            _window(x, corner, blocking.sizes).reshape(blocking.block_aval.shape)
            for x, corner, blocking in zip(merge(self.written, self.sources, regions), starts, mapping.blockings)
        ]
        new_blocks, new_scratch = split_list(self.jaxpr(*ids, *self.closure, *blocks, *scratch), len(regions))
        regions = [
            lax.dynamic_update_slice(x, new.reshape(blocking.sizes), corner, allow_negative_indices=False)
            if x.shape != blocking.sizes
            else new.reshape(blocking.sizes)
            for x, new, corner, blocking in zip(regions, new_blocks, corners, self.written_blocks)
        ]
        changing = mapping.written[len(self.written) :]
        return regions, merge(changing, partition(changing, scratch)[0], new_scratch)

    def _steps(self, task: dict[int, Any], ids: list[Any], state: Any) -> Any:
        """Loop over the axes that follow `ids`."""
        axis = len(ids)
        if axis == len(self.sizes):
            return self._step(ids, state)
        if axis in task or self.mapping.grid[axis] == 1:
            return self._steps(task, [*ids, task.get(axis, np.int32(0))], state)
        return lax.fori_loop(np.int32(0), self.sizes[axis], lambda i, state: self._steps(task, [*ids, i], state), state)

    def _task(self, number: Any) -> tuple[list[Any], list[list[Any]]]:
        """One task's regions once it has run, and their corners."""
        mapping, task = self.mapping, {}
        for axis in reversed(mapping.parallel):
            task[axis], number = lax.rem(number, self.sizes[axis]), lax.div(number, self.sizes[axis])
        first = [task.get(axis, np.int32(0)) for axis in range(len(self.sizes))]
        corners, regions = [], []
        for x, blocking, region in zip(self.targets, self.written_blocks, mapping.regions):
            corners.append(_only(blocking.starts(*first), region.narrow))
            sizes = [size if flag else whole for size, whole, flag in zip(blocking.sizes, x.shape, region.narrow)]
            regions.append(_window(x, corners[-1], sizes))
        return self._steps(task, [], (regions, list(map(self.fill, mapping.scratch))))[0], corners

    def _assembled(self, target: Any, parts: Any, corners: list[Any], region: Region) -> Any:
        parallel, axes = self.mapping.parallel, tuple(range(target.ndim))
        if region.tiled_by is None:
            numbers = lax.ScatterDimensionNumbers(tuple(axis + 1 for axis in axes), (), axes)
            return lax.scatter(target, jnp.stack(corners, 1), parts, numbers, unique_indices=True, mode="clip")
        order = []
        for axis, tiler in enumerate(region.tiled_by):
            order += [len(parallel) + axis] if tiler is None else [parallel.index(tiler), len(parallel) + axis]
        parts = parts.reshape(*[self.mapping.grid[axis] for axis in parallel], *parts.shape[1:])
        return parts.transpose(order).reshape(target.shape)

    def outputs(self, batch_size: int | None = None) -> list[Any]:
        mapping = self.mapping
        if mapping.parallel:
            count = math.prod(int(self.sizes[axis]) for axis in mapping.parallel)
            parts, corners = lax.map(self._task, lax.iota(dtypes.int32, count), batch_size=batch_size)
            targets = list(map(self._assembled, self.targets, parts, corners, mapping.regions))
        else:
            targets = self._task(None)[0]
        pairs = list(zip(merge(self.written, self.sources, targets), mapping.blockings))
        return [
            x[tuple(slice(low, low + size) for (low, _), size in zip(blocking.padding, blocking.aval.shape))]
            for x, blocking in pairs[len(pairs) - len(mapping.aliases) :]
        ]


class PallasCall(Builtin):
    """Run a traced kernel over a grid. Derivatives and batching are those of the loops that it becomes."""

    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, grid_mapping: GridMapping, **params: Any) -> list[ShapedArray]:
        blockings, vma = grid_mapping.blockings, frozenset().union(*[aval.vma for aval in avals])
        return [x.aval.update(vma=vma) for x in blockings[len(blockings) - len(grid_mapping.aliases) :]]

    def effects(self, *avals: Any, jaxpr: ClosedJaxpr, **params: Any) -> frozenset[Any]:
        return jaxpr.effects

    def expand(self, *args: Any, jaxpr: ClosedJaxpr, grid_mapping: GridMapping, name: str) -> list[Any]:
        return _Run(args, jaxpr, grid_mapping, unwritten).outputs()

    def expand_on_accelerator(self, *args: Any, jaxpr: ClosedJaxpr, grid_mapping: GridMapping, name: str) -> list[Any]:
        """Many tasks at once, as one batch."""
        values = [*jaxpr.invars, *(var for eqn in all_equations(jaxpr.jaxpr) for var in eqn.outvars)]
        largest = max([1, *(var.aval.size for var in values)])
        return _Run(args, jaxpr, grid_mapping, unwritten).outputs(max(_ELEMENTS_AT_ONCE // largest, 1))

    def jvp(self, primals: Any, tangents: Any, *, jaxpr: ClosedJaxpr, grid_mapping: GridMapping, name: str) -> Any:
        # A NaN in the padding would survive being multiplied by its cotangent of zero.
        return ad.jvp_flat(lambda *args: _Run(args, jaxpr, grid_mapping, hooks.zeros).outputs(), primals, tangents)


pallas_call_p = PallasCall("pallas_call")
