"""`shard_map` and `smap`: functions written for one device, with explicit collectives."""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

from cotan._core.array import ArrayImpl, is_array_like, typeof
from cotan._core.caches import remember
from cotan._core.config import settings
from cotan._core.lists import merge, partition
from cotan._core.mesh import AbstractMesh, Mesh, get_abstract_mesh, with_devices
from cotan._core.sharding import UNCONSTRAINED, PartitionSpec, entry_names, padded, spec_names
from cotan._core.source import with_user_line
from cotan._core.staging import DebugInfo, function_name, hoist_tracers, trace_to_jaxpr
from cotan._core.trace import eval_trace, state
from cotan._core.tree import PyTreeDef, broadcast_prefix, leaf_paths, tree_flatten, tree_map
from cotan._core.typing import PyTree
from cotan._parallel.manual import block_type, per_device, shard_map_p
from cotan._parallel.peeking import Peeker
from cotan._transforms.boundary import check_callable, transformed
from cotan.lax._collectives import pvary

_KEPT_TRACES = 64


class _Infer:
    def __repr__(self) -> str:
        return "Infer"


Infer: Any = _Infer()


def _mesh_for(mesh: Any, leaves: list[Any]) -> Any:
    in_force = get_abstract_mesh()
    if mesh is None and in_force.empty:
        raise ValueError(
            with_user_line("shard_map needs a mesh. Pass one as `mesh`, or put one in force with set_mesh.")
        )
    if mesh is not None and not isinstance(mesh, (Mesh, AbstractMesh)):
        raise TypeError(with_user_line(f"shard_map needs a Mesh or an AbstractMesh, got {mesh!r:.200}."))
    if in_force.manual_axes and mesh is not None and mesh.shape_tuple != in_force.shape_tuple:
        raise ValueError(with_user_line(f"A shard_map within another must use its mesh, {in_force}, not {mesh}."))
    if mesh is None or in_force.shape_tuple == mesh.shape_tuple:  # the types of its axes may have been changed
        return with_devices(in_force, mesh)
    return with_devices(mesh, *[getattr(getattr(x, "_sharding", None), "mesh", None) for x in leaves])


def _leaf_specs(what: str, specs: PyTree, tree: PyTreeDef, axes: Collection[Hashable]) -> list[Any]:
    try:
        found = broadcast_prefix(specs, tree, lambda part: part is None)
    except ValueError:
        raise ValueError(with_user_line(f"shard_map {what} must be a tree prefix of {tree}, but is {specs}.")) from None
    for spec in found:
        if spec is None or spec is Infer:
            continue
        if not isinstance(spec, PartitionSpec) or UNCONSTRAINED in tuple(spec):
            raise TypeError(with_user_line(f"shard_map {what} must be a pytree of PartitionSpecs, but has {spec!r}."))
        if not set(spec_names(spec)) <= set(axes):
            raise ValueError(with_user_line(f"shard_map {what} may only name the axes {axes}, but has {spec}."))
    return found


def _inferred(x: Any, mesh: Any, axes: Collection[Hashable]) -> PartitionSpec:
    if not set(axes) <= set(mesh.explicit_axes):
        raise TypeError(with_user_line(f"shard_map needs in_specs, since not all of {axes} are Explicit in {mesh}."))
    return PartitionSpec(*[[name for name in entry_names(entry) if name in axes] for entry in typeof(x).sharding.spec])


def _checked_output(x: Any, spec: Any, name: str, axes: Collection[Hashable], check_vma: bool) -> Any:
    if spec is None or spec is Infer or not is_array_like(x):
        raise TypeError(
            with_user_line(f"shard_map needs an array and a PartitionSpec for {name}; got {x!r} and {spec}.")
        )
    try:
        padded(spec, typeof(x).ndim)
    except ValueError:
        raise ValueError(
            with_user_line(
                f"out_specs has {spec} for {name}, which is too long for {typeof(x)}. Add an axis with [None]."
            )
        ) from None
    if unlisted := [axis for axis in axes if axis in typeof(x).vma and axis not in spec_names(spec)]:
        raise ValueError(
            with_user_line(
                f"shard_map was given out_specs which require replication which can't be statically inferred: {name} "
                f"may differ along the mesh axes {unlisted}, which {spec} leaves out. "
                "Name them in the spec, reduce over them with psum or pmean, or pass check_vma=False."
            )
        )
    return pvary(x, spec_names(spec)) if check_vma else x


def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    *,
    out_specs: PyTree,
    in_specs: PyTree = Infer,
    mesh: Any = None,
    axis_names: Collection[Hashable] = frozenset(),
    check_vma: bool = True,
) -> Any:
    """Run `f` on each device of a mesh, on that device's blocks of the arguments, and join the blocks it returns.

    `in_specs` and `out_specs` say how arrays are cut and joined; an argument whose spec is None is passed as it is.
    `f` can use collectives over `axis_names`, by default all the mesh's axes; the others are partitioned as in `jit`.
    With `check_vma`, a result must be provably equal along every axis that its spec leaves out.
    """
    if f is None:
        options = {"in_specs": in_specs, "mesh": mesh, "axis_names": axis_names, "check_vma": check_vma}
        return functools.partial(shard_map, out_specs=out_specs, **options)
    check_callable(f)
    function, traces = f, dict[Any, Any]()

    def trace(tree: PyTreeDef, traced: list[bool], passed: list[Any], avals: list[Any], axes: Any, peeker: Any) -> Any:
        found: list[Any] = []

        def flat(*blocks: Any) -> list[Any]:
            staging: Any = state.trace
            staging.peeker = peeker
            try:
                outputs, out_tree = tree_flatten(function(*tree.unflatten(merge(traced, passed, blocks))))
            finally:
                staging.peeker = None
            specs = _leaf_specs("out_specs", out_specs, out_tree, axes)
            found.extend((tuple(specs), out_tree))
            names = [f"{function_name(function)}'s result{path}" for path in leaf_paths(out_tree)]
            return [_checked_output(*parts, axes, check_vma) for parts in zip(outputs, specs, names)]

        return *hoist_tracers(*trace_to_jaxpr(flat, avals, DebugInfo("shard_map", function))), *found

    def mapped(*args: Any) -> Any:
        leaves, tree = tree_flatten(args)
        used = _mesh_for(mesh, leaves)
        free = [name for name in used.axis_names if name not in used.manual_axes]
        if not set(axis_names) <= set(free):
            raise ValueError(with_user_line(f"axis_names must be among the axes {free} that {used} leaves unmapped."))
        axes = tuple(name for name in free if name in axis_names or not axis_names)
        specs = _leaf_specs("in_specs", tuple(in_specs) if type(in_specs) is list else in_specs, tree, axes)
        traced = [spec is not None for spec in specs]
        passed, arrays = partition(traced, leaves)
        specs = [
            _inferred(x, used, axes) if spec is Infer else spec for x, spec in zip(leaves, specs) if spec is not None
        ]
        params = {"mesh": used, "manual_axes": axes, "check_vma": check_vma}
        # One process may print what the others do not, and could not compute it without them.
        is_known = state.trace is eval_trace and isinstance(used, Mesh) and not used.is_multi_process
        peeker = None
        with per_device(**params):
            avals = [block_type(typeof(x), used, spec, check_vma) for x, spec in zip(arrays, specs)]
            key = tree, settings.key, state.axes, *avals
            if (staged := traces.get(key)) is None:
                peeker = Peeker(arrays, specs, params) if is_known else None
                staged = trace(tree, traced, passed, avals, axes, peeker)
        jaxpr, captured, results, out_tree = staged
        if not passed and not (peeker and peeker.used) and all(isinstance(x, ArrayImpl) for x in captured):
            remember(traces, key, staged, _KEPT_TRACES)
        specs = [PartitionSpec()] * len(captured) + specs
        outputs = shard_map_p.bind(*captured, *arrays, jaxpr=jaxpr, in_specs=tuple(specs), out_specs=results, **params)
        return out_tree.unflatten(outputs)

    return transformed(f, mapped, "The per-device version")


def smap(
    f: Callable[..., Any] | None = None, /, *, in_axes: Any = Infer, out_axes: Any, axis_name: Hashable
) -> Callable[..., Any]:
    """`shard_map` over one axis of the mesh in force, with the arrays' split axes given as `vmap`'s are."""

    def spec(axis: Any) -> Any:
        if axis is not None and axis is not Infer and (type(axis) is not int or axis < 0):
            raise TypeError(with_user_line(f"smap's axes must be None or non-negative integers, got {axis!r}."))
        return axis if axis is Infer else PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, axis_name)

    inputs, outputs = (tree_map(spec, axes, is_leaf=lambda x: x is None) for axes in (in_axes, out_axes))
    return shard_map(f, in_specs=inputs, out_specs=outputs, axis_names={axis_name})
