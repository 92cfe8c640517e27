"""`xmap`: programs in which array axes have names, and are spread over devices and loops by those names.

A named axis is cut into (devices, steps, the rest). A `shard_map` takes the devices, a `scan` inside it the steps, and
a `vmap` inside all the `scan`s the rest. `lax/_axis_names.py` points collectives at the right ones of these.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np

from cotan import lax
from cotan._core.array import Array, typeof
from cotan._core.config import Option, settings
from cotan._core.jaxpr import eval_jaxpr
from cotan._core.lists import merge, partition
from cotan._core.mesh import mesh_in_force
from cotan._core.sharding import PartitionSpec, entry_names
from cotan._core.source import with_user_line
from cotan._core.staging import trace_to_jaxpr
from cotan._core.trace import state
from cotan._core.tree import PyTreeDef, broadcast_prefix, leaf_paths, tree_flatten
from cotan._core.typing import PyTree
from cotan._parallel import named
from cotan._transforms.boundary import check_callable, transformed
from cotan._transforms.jit import jit
from cotan._transforms.shard_map import shard_map
from cotan.interpreters import batching
from cotan.lax._axis_names import Part, parts_in_scope
from cotan.lax._collectives import cut_axis, join_axes

__all__ = ["SerialLoop", "serial_loop", "xmap"]

Flat = Callable[..., list[Any]]
_loops = Option("cotan_serial_loops", (), "The loops that `serial_loop` has declared.", traced=True)


def _refuse(message: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(with_user_line(f"xmap: {message}"))


class SerialLoop:
    """A resource that runs a named axis in `length` chunks, one after another, to save memory."""

    def __init__(self, length: int) -> None:
        self.length = operator.index(length)
        if self.length < 1:
            _refuse(f"a loop needs a positive length, got {length}.")

    def __repr__(self) -> str:
        return f"SerialLoop({self.length})"


def serial_loop(name: Hashable, length: int) -> AbstractContextManager[None]:
    """A context in which `name` is a resource: a loop of `length` steps, which several axes may use."""
    return _loops((*_loops.value, (name, SerialLoop(length).length)))


def _named_shape(x: Any) -> dict[Hashable, int]:
    """The size of each named axis of a value in the function that `xmap` maps."""
    parts = named.parts_of(x)
    return {part.name: part.size for part in parts_in_scope() if part in parts}


Array.named_shape = property(_named_shape)  # type: ignore[attr-defined]


class _Spec:
    """One leaf of `in_axes` or `out_axes`."""

    def __init__(self, spec: Any) -> None:
        listed = isinstance(spec, list)
        self.rank = len(spec) if listed and spec[-1:] != [...] else None
        pairs = list(enumerate(spec if self.rank is not None else spec[:-1])) if listed else spec.items()
        self.positions = {name: position for position, name in pairs if name is not None}
        names = [name for _, name in pairs if name is not None]
        if len(self.positions) < len(names) or ... in names or min(self.positions.values(), default=0) < 0:
            _refuse(f"{spec} must have distinct names, no negative positions, and `...` only at the end.")

    def check_rank(self, rank: int, what: str) -> None:
        if self.rank not in (None, rank) or max(self.positions.values(), default=-1) >= rank:
            exactly = "" if self.rank is None else f" and a rank of {self.rank}"
            _refuse(f"{what} has rank {rank}, but its spec has the positions {self.positions}{exactly}.")

    def order(self, names: Sequence[Hashable], rank: int) -> list[int]:
        """The array's axes, with the named ones first and in the order of `names`."""
        first = [self.positions[name] for name in names if name in self.positions]
        return first + [axis for axis in range(rank) if axis not in first]


def _is_spec(x: Any) -> bool:
    if isinstance(x, dict):
        return all(type(key) is int for key in x)
    return isinstance(x, list) and not any(isinstance(entry, (dict, list, tuple)) for entry in x)


def _specs(what: str, axes: PyTree, tree: PyTreeDef) -> list[_Spec]:
    try:
        found = broadcast_prefix(axes, tree, _is_spec)
    except ValueError:
        _refuse(f"{what} must be a tree prefix of {tree}, but is {axes}.")
    if not all(map(_is_spec, found)):
        _refuse(
            f"each leaf of {what} must be a list of names, or a dict from positions to names; got {axes}.", TypeError
        )
    return list(map(_Spec, found))


def _meshes() -> tuple[Any, Any]:
    return settings.cotan_mesh, settings.cotan_entered_mesh


def _part(name: Hashable, size: int, resources: tuple[Any, ...]) -> Part:
    declared, mesh = dict(_loops.value), settings.cotan_abstract_mesh or settings.cotan_entered_mesh
    lengths = [x.length if isinstance(x, SerialLoop) else declared.get(x) for x in resources]
    mesh_axes = tuple(x for x, length in zip(resources, lengths) if length is None)
    if unknown := [x for x in mesh_axes if mesh is None or x not in mesh.axis_names]:
        _refuse(f"the resources {unknown} of {name!r} are neither axes of the mesh in force nor serial loops.")
    if len(set(resources)) < len(resources) or resources[: len(mesh_axes)] != mesh_axes:
        _refuse(f"the resources of {name!r} must be distinct, with mesh axes before loops; got {resources}.")
    devices, steps = math.prod(mesh.shape[x] for x in mesh_axes), math.prod(filter(None, lengths))
    if size % (devices * steps):
        _refuse(
            f"the size {size} of {name!r} is not divisible by {devices * steps}, that of its resources {resources}."
        )
    # Along a mesh axis that an outer map has taken, this device is on its own.
    free = tuple(x for x in mesh_axes if x not in mesh.manual_axes)
    return Part(name, size, resources, free, steps if any(lengths) else None, _meshes())


class _Call:
    """One call. Between its edges, every array has its named axes first, in the order of `parts`."""

    def __init__(self, parts: Sequence[Part], inputs: list[_Spec]) -> None:
        self.parts, self.names, self.inputs = parts, [part.name for part in parts], inputs
        self.mesh_axes = {axis for part in parts for axis in part.mesh_axes}
        self.mesh = mesh_in_force("xmap") if self.mesh_axes else None
        # These two are known once the function has run.
        self.outputs: list[_Spec] = []
        self._out_specs: list[PartitionSpec] = []

    def own(self, spec: _Spec) -> list[Part]:
        return [part for part in self.parts if part.name in spec.positions]

    def _chunk(self, part: Part) -> int:
        devices = math.prod(self.mesh.shape[axis] for axis in part.mesh_axes)  # type: ignore[union-attr]
        return part.size // devices // (part.steps or 1)

    def _partition_spec(self, spec: _Spec) -> PartitionSpec:
        named.together(self.own(spec))
        return PartitionSpec(*[part.mesh_axes for part in self.own(spec)])

    def _recorded(self, function: Flat, outer: Sequence[named.Parts]) -> Flat:
        """`function`, traced as a whole before it is batched, so that its values' named axes can be followed."""

        def following(*args: Any) -> list[Any]:
            for x, spec, others in zip(args, self.inputs, outer):
                named.declare(x, others.union(self.own(spec)))
            results = function(*args)
            named.catch_up(state.trace)
            self._out_specs[:] = map(self._partition_spec, self.outputs)
            return results

        return lambda *args: eval_jaxpr(*trace_to_jaxpr(following, list(map(typeof, args))), *args)

    def _vectorised(self, function: Flat, part: Part) -> Flat:
        data = batching.AxisData(part, self._chunk(part))

        def leave(x: Any, dim: int | None, spec: _Spec) -> Any:
            if part.name in spec.positions:
                return batching.bdim_at_front(x, dim, data.size)
            if dim is not None:
                _refuse(f"a result has the axis {part}, which out_axes lacks. List it, or reduce over it.", TypeError)
            return x

        def mapped(*args: Any) -> list[Any]:
            dims = [0 if part.name in spec.positions else None for spec in self.inputs]
            return list(map(leave, *batching.batch_flat(function, data, args, dims), self.outputs))

        return mapped

    def _looped(self, function: Flat, part: Part) -> Flat:
        def chunks(x: Any, spec: _Spec) -> Any:
            at = self.own(spec).index(part)
            return batching.moveaxis(cut_axis(x, at, part.steps or 1), at, 0)

        def joined(stack: Any, spec: _Spec) -> Any:
            if part.name not in spec.positions:
                return lax.index_in_dim(stack, 0, keepdims=False)
            at = self.own(spec).index(part)
            return join_axes(batching.moveaxis(stack, 0, at), at)

        def loop(*args: Any) -> list[Any]:
            has_axis = [part.name in spec.positions for spec in self.inputs]
            shared, mapped = partition(has_axis, args)
            xs = list(map(chunks, mapped, partition(has_axis, self.inputs)[1]))
            _, stacks = lax.scan(lambda _, x: (None, function(*merge(has_axis, shared, x))), None, xs, part.steps)
            return list(map(joined, stacks, self.outputs))

        return loop

    def run(self, function: Flat, args: Sequence[Any]) -> list[Any]:
        in_specs = tuple(map(self._partition_spec, self.inputs))
        function = self._recorded(function, list(map(named.parts_of, args)))
        function = functools.reduce(self._vectorised, reversed(self.parts), function)
        function = functools.reduce(self._looped, [part for part in self.parts if part.steps], function)
        if self.mesh_axes:
            # Without the check, a derivative inside the function is each example's own, as it is under `vmap`.
            specs = {"in_specs": in_specs, "out_specs": self._out_specs}
            function = shard_map(function, mesh=self.mesh, axis_names=self.mesh_axes, check_vma=False, **specs)
        return function(*args)


def _sizes(leaves: Sequence[Any], specs: Sequence[_Spec], tree: PyTreeDef, given: Mapping[Hashable, int]) -> Any:
    sizes = {name: operator.index(size) for name, size in given.items()}
    for x, spec, path in zip(leaves, specs, leaf_paths(tree)):
        spec.check_rank(typeof(x).ndim, f"args{path}")
        for name, position in spec.positions.items():
            if sizes.setdefault(name, size := typeof(x).shape[position]) != size:
                _refuse(f"the axis {name!r} has size {sizes[name]}, but in args{path} it has size {size}.")
    of_meshes = {axis for part in parts_in_scope() for axis in part.mesh_axes}
    in_use = {name.name if type(name) is Part else name for name, _ in state.axes if name not in of_meshes}
    if reused := sizes.keys() & in_use:
        _refuse(f"the names {reused} are already in use outside this xmap.")
    return sizes


def xmap(
    fun: Callable[..., Any],
    in_axes: PyTree,
    out_axes: PyTree,
    *,
    axis_sizes: Mapping[Hashable, int] | None = None,
    axis_resources: Mapping[Hashable, Any] | None = None,
    donate_argnums: int | Sequence[int] = (),
    backend: str | None = None,
) -> Callable[..., Any]:
    """Compile `fun`, with some axes of its arguments turned into names, and names turned back into its results' axes.

    A spec is `{position: name}`, or a list of names for the leading axes that ends in `...` if there are more.
    `axis_sizes` has the sizes that no argument gives. `axis_resources` spreads a name over axes of the mesh in force,
    and then over serial loops; that never changes the result.
    """
    check_callable(fun)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) and not _is_spec(in_axes) else in_axes
    resources = {name: entry_names(given) for name, given in (axis_resources or {}).items()}

    def whole(*args: Any) -> Any:
        if any(part.meshes != _meshes() for part in parts_in_scope()):
            _refuse("the mesh cannot change inside an xmap. Enter it before the outermost one.", RuntimeError)
        leaves, tree = tree_flatten(args)
        inputs = _specs("in_axes", in_axes, tree)
        sizes = _sizes(leaves, inputs, tree, axis_sizes or {})
        if unknown := resources.keys() - sizes.keys():
            _refuse(f"axis_resources has the unknown names {unknown}.")
        call = _Call([_part(name, size, resources.get(name, ())) for name, size in sizes.items()], inputs)
        out_trees = []

        def elements(*values: Any) -> list[Any]:
            results, out_tree = tree_flatten(fun(*tree.unflatten(values)))
            call.outputs[:] = _specs("out_axes", out_axes, out_tree)
            for x, spec, path in zip(results, call.outputs, leaf_paths(out_tree)):
                if unknown := spec.positions.keys() - sizes.keys():
                    _refuse(f"out_axes has the unknown names {unknown}. Give their sizes in axis_sizes.")
                spec.check_rank(typeof(x).ndim + len(spec.positions), f"with its named axes, result{path}")
            out_trees.append(out_tree)
            return results

        leading = [lax.transpose(x, spec.order(call.names, typeof(x).ndim)) for x, spec in zip(leaves, inputs)]
        results = call.run(elements, leading)
        orders = [np.argsort(spec.order(call.names, typeof(x).ndim)).tolist() for x, spec in zip(results, call.outputs)]
        return out_trees[-1].unflatten(map(lax.transpose, results, orders))

    compiled = jit(whole, donate_argnums=donate_argnums, backend=backend)
    # Within another xmap there is no call, so that `named_shape` still shows the outer names.
    return transformed(fun, lambda *args: (whole if state.axes else compiled)(*args), "The version with named axes")
