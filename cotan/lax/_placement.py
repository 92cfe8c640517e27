"""Saying, within a program, where an array should be."""

import math
from collections.abc import Sequence
from typing import Any

from cotan._core import hooks
from cotan._core.array import typeof
from cotan._core.placement import device_put
from cotan._core.sharding import UNCONSTRAINED, NamedSharding, as_named, entry_names, padded, spec_names, typed
from cotan._core.source import with_user_line
from cotan._core.trace import eval_trace, state
from cotan._core.tree import broadcast_prefix, tree_flatten
from cotan._core.typing import PyTree
from cotan.interpreters import batching
from cotan.lax._builtin import Builtin

__all__ = ["device_put_p", "sharding_constraint_p", "with_sharding_constraint"]


class DevicePut(Builtin):
    """Each operand on its entry of `devices`. Within a program that changes nothing."""

    multiple_results = True

    def evaluate(self, *args: Any, devices: Sequence[Any], **params: Any) -> list[Any]:
        return device_put(list(args), list(devices))

    def expand(self, *args: Any, **params: Any) -> list[Any]:
        return list(args)

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        return list(cotangents)


device_put_p = DevicePut("device_put")


class ShardingConstraint(Builtin):
    """The identity, whose result lies as `sharding` says. That includes explicit mesh axes, so it also reshards."""

    linear = True
    cache_types = False

    def abstract(self, x: Any, *, sharding: NamedSharding) -> Any:
        sharding.shard_shape(x.shape)
        named = set(spec_names(sharding.spec))
        entries = [
            [name for name in entry_names(old) if name in sharding.mesh.axis_names and name not in named]
            if new is UNCONSTRAINED
            else new
            for new, old in zip(padded(sharding.spec, x.ndim), x.sharding.spec)
        ]
        return typed(x, sharding.update(spec=entries))

    def evaluate(self, x: Any, *, sharding: NamedSharding) -> Any:
        return hooks.put_on_mesh(x, sharding)

    def expand(self, x: Any, *, sharding: NamedSharding) -> Any:
        return x

    def transpose(self, cotangent: Any, x: Any, *, sharding: NamedSharding) -> list[Any]:
        return [self.bind(cotangent, sharding=sharding)]

    def batch_axis(self, axis_data: batching.AxisData, args: Any, dims: Any, *, sharding: NamedSharding) -> Any:
        (x,), (dim,) = args, dims
        if dim is None:
            return self.bind(x, sharding=sharding), None
        entries = list(padded(sharding.spec, typeof(x).ndim - 1))
        entries.insert(dim, axis_data.spmd_name or UNCONSTRAINED)
        return self.bind(x, sharding=sharding.update(spec=entries)), dim


sharding_constraint_p = ShardingConstraint("sharding_constraint")


def with_shardings(x: PyTree, shardings: PyTree, caller: str, adapt: Any = None) -> PyTree:
    """Lay out each leaf as its entry in a prefix tree says. None, or a single device, leaves it as it is."""
    leaves, tree = tree_flatten(x)
    try:
        wanted = broadcast_prefix(shardings, tree, lambda part: part is None)
    except ValueError:
        problem = f"{caller} must be given a tree prefix of the value, but got {shardings} for {tree}."
        raise ValueError(with_user_line(problem)) from None

    def place(leaf: Any, sharding: Any) -> Any:
        sharding = sharding if sharding is None else as_named(sharding, caller)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return leaf
        return sharding_constraint_p.bind(leaf, sharding=sharding if adapt is None else adapt(leaf, sharding))

    return tree.unflatten(map(place, leaves, wanted))


def _keeping_explicit_axes(x: Any, sharding: NamedSharding) -> NamedSharding:
    aval, mesh = typeof(x), sharding.mesh
    if mesh.are_all_axes_explicit:  # there is nothing to choose, so it is a check
        if typed(aval, sharding).sharding.spec != aval.sharding.spec:
            raise AssertionError(
                with_user_line(
                    f"On a mesh with no Auto axes, with_sharding_constraint asserts a sharding, but {aval} does not "
                    f"have {sharding.spec}. Use reshard to change it."
                )
            )
        return sharding
    if not set(spec_names(sharding.spec)) <= set(mesh.auto_axes):
        raise ValueError(
            with_user_line(
                f"with_sharding_constraint can only refer to Auto axes of the mesh, but got {sharding.spec} on {mesh}. "
                "Use reshard for Explicit axes, or give the mesh axis_types of AxisType.Auto."
            )
        )
    if state.trace is not eval_trace:  # blocks are equal, so an axis that cannot be cut is left to the partitioner
        entries = padded(sharding.spec, aval.ndim)
        counts = [math.prod(mesh.shape[name] for name in entry_names(entry)) for entry in entries]
        if any(uneven := [type(size) is int and size % count for size, count in zip(aval.shape, counts)]):
            sharding = sharding.update(spec=[UNCONSTRAINED if flag else x for flag, x in zip(uneven, entries)])
    if aval._sharding is None or not mesh.explicit_axes:
        return sharding
    pairs = zip(aval.sharding.spec, padded(sharding.spec, aval.ndim))
    return sharding.update(spec=[entry_names(old) + entry_names(new) if old else new for old, new in pairs])


def with_sharding_constraint(x: PyTree, shardings: PyTree) -> PyTree:
    """`x`, which the partitioner must lay out in this way over the mesh's `Auto` axes. So must it `x`'s cotangent."""
    return with_shardings(x, shardings, "with_sharding_constraint", _keeping_explicit_axes)
