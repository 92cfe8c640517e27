"""`pmap`: a `shard_map` that gives each device one slice of an axis."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from cotan import lax
from cotan._core import devices as known_devices
from cotan._core.array import typeof
from cotan._core.avals import canonicalize_axis
from cotan._core.config import settings
from cotan._core.mesh import Mesh, empty_mesh, get_abstract_mesh, use_abstract_mesh
from cotan._core.sharding import NamedSharding, PartitionSpec
from cotan._core.source import with_user_line
from cotan._core.tree import tree_flatten, tree_map
from cotan._parallel.arrays import ShardedArray, local_part, make_array_from_process_local_data
from cotan._parallel.dispatch import put_on_mesh
from cotan._transforms import jit_arguments as arguments
from cotan._transforms.boundary import check_callable, transformed
from cotan._transforms.jit import jit
from cotan._transforms.shard_map import shard_map
from cotan._transforms.vmap import axis_for_each_leaf, mapped_size, vmap
from cotan.interpreters.batching import moveaxis

_UNNAMED = "pmap_axis"
_KEPT_PROGRAMS = 64


def _spec(name: Hashable, axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, name)


@functools.lru_cache(_KEPT_PROGRAMS)
def _mesh(name: Hashable, size: int, chosen: tuple[Any, ...] | None, everyone: tuple[Any, ...]) -> Mesh:
    """The mesh on which this process maps `size` slices."""
    devices = chosen or (everyone if known_devices.process_count() > 1 else everyone[:size])
    local = [device for device in devices if device.process_index == known_devices.process_index()]
    if len(local) != size or not size:
        raise ValueError(
            with_user_line(
                f"pmap got an axis of size {size}, but this process has {len(chosen or known_devices.local_devices())} "
                "devices for it. Set jax_num_cpu_devices before the first use of a device, or use vmap."
            )
        )
    return Mesh(devices, (name,))


def _moved(x: Any, sharding: NamedSharding) -> Any:
    """`pmap` takes arrays from any devices."""
    return put_on_mesh(x, sharding) if type(x) is ShardedArray and x.sharding.mesh != sharding.mesh else x


def pmap(
    fun: Callable[..., Any],
    axis_name: Hashable = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Iterable[int] = (),
    devices: Sequence[Any] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: int | Iterable[int] = (),
) -> Callable[..., Any]:
    """Compile `fun`, and run it on one device for each slice of its arguments along `in_axes`.

    The axes are given as for `vmap`, and collectives can name the mapped axis. With several processes, each passes
    and gets back its own slices. A `pmap` inside another per-device function runs its slices on that one device.
    """
    check_callable(fun)
    static = arguments.Selection(fun, "static", static_broadcasted_argnums, ())
    donated = arguments.Selection(fun, "donate", donate_argnums, ())
    chosen = None if devices is None else tuple(devices)
    name = _UNNAMED if axis_name is None else axis_name
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def on_slices(tree: Any, statics: Any, *leaves: Any) -> Any:
        args, kwargs = arguments.rebuild(tree, leaves, statics)
        return fun(*args, **kwargs)

    @functools.lru_cache(_KEPT_PROGRAMS)
    def program(mesh: Mesh, tree: Any, statics: Any, axes: tuple[Any, ...]) -> Any:
        def whole(*leaves: Any) -> Any:
            found: list[Any] = []

            def one_device(*blocks: Any) -> list[Any]:
                slices = [x if axis is None else lax.squeeze(x, (axis,)) for x, axis in zip(blocks, axes)]
                outputs, out_tree = tree_flatten(on_slices(tree, statics, *slices))
                found[:] = out_tree, axis_for_each_leaf("pmap out_axes", out_axes, out_tree)
                pairs = list(zip(outputs, found[1]))
                return [
                    {n: x for n, (x, axis) in enumerate(pairs) if axis is None},
                    {n: lax.expand_dims(x, (0,)) for n, (x, axis) in enumerate(pairs) if axis is not None},
                ]

            specs = {"in_specs": tuple(_spec(name, x) for x in axes), "out_specs": [_spec(name, None), _spec(name, 0)]}
            shared, stacks = shard_map(one_device, mesh=mesh, check_vma=False, **specs)(*leaves)
            results = [shared[n] if to is None else moveaxis(stacks[n], 0, to) for n, to in enumerate(found[1])]
            return found[0].unflatten(results)

        return jit(whole, donate_argnums=arguments.selected_leaves(donated, tree))

    def flattened(args: Any, kwargs: Any) -> tuple[list[Any], int, tuple[Any, Any, tuple[Any, ...]]]:
        """The leaves, the number of slices, and what `program` needs to know about them."""
        if type(in_axes) is tuple and len(in_axes) != len(args):
            raise ValueError(with_user_line(f"pmap has {len(in_axes)} in_axes, but got {len(args)} arguments."))
        dynamic, statics = arguments.split_static(static, args, kwargs)
        leaves, tree = tree_flatten(dynamic)
        axes = axis_for_each_leaf("pmap in_axes", in_axes, tree.children()[0])
        axes += [0] * (len(leaves) - len(axes))
        size = mapped_size("pmap", leaves, axes, tree, axis_size if known_devices.process_count() == 1 else None)
        axes = [None if axis is None else canonicalize_axis(axis, typeof(x).ndim) for x, axis in zip(leaves, axes)]
        return leaves, size, (tree, statics, tuple(axes))

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, size, (tree, statics, axes) = flattened(args, kwargs)
        if get_abstract_mesh().manual_axes or settings.jax_disable_jit:
            return vmap(functools.partial(on_slices, tree, statics), axes, out_axes, axis_name, size)(*leaves)
        mesh = _mesh(name, size, chosen, tuple(known_devices.devices(backend)))
        shardings = [NamedSharding(mesh, _spec(name, axis)) for axis in axes]
        if mesh.is_multi_process:
            leaves = make_array_from_process_local_data(shardings, leaves)
        with use_abstract_mesh(empty_mesh):
            results = program(mesh, tree, statics, axes)(*map(_moved, leaves, shardings))
        return tree_map(local_part, results) if mesh.is_multi_process else results

    parallel = transformed(fun, mapped, "The parallel version")
    staged = jit(parallel, static_argnums=static.numbers, donate_argnums=donated.numbers)
    parallel.trace, parallel.lower = staged.trace, staged.lower
    return parallel
