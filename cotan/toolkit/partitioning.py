"""Deciding how parameters are laid out on a mesh: by patterns in their names, or by the names of their axes.

Everything in `cotan.toolkit.utils` is here too.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import cotan
from cotan import Array, lax, tree
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.experimental import mesh_utils
from cotan.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, get_abstract_mesh
from cotan.toolkit._arrays import whole
from cotan.toolkit.utils import (
    GenerateRNG,
    JaxRNG,
    average_metrics,
    count_num_params,
    flatten_tree,
    global_norm,
    named_tree_map,
)

__all__ = [
    "GenerateRNG",
    "JaxRNG",
    "PjitPartitioner",
    "average_metrics",
    "count_num_params",
    "create_mesh",
    "flatten_tree",
    "get_jax_mesh",
    "global_norm",
    "logical_to_mesh_axes",
    "make_shard_and_gather_fns",
    "match_partition_rules",
    "named_tree_map",
    "standard_logical_axis_rules",
    "with_sharding_constraint",
]

AxisRules = Sequence[tuple[str, Any]]


def match_partition_rules(rules: Iterable[tuple[str, Any]], params: Any) -> Any:
    """For each leaf, the first rule's spec whose pattern is found in its `/`-joined path. One element gets `P()`."""
    patterns = [(re.compile(pattern), spec) for pattern, spec in rules]

    def spec_of(name: str, leaf: Any) -> Any:
        if math.prod(np.shape(leaf)) == 1:
            return PartitionSpec()
        for pattern, spec in patterns:
            if pattern.search(name):
                return spec
        raise ValueError(
            with_user_line(f"No partition rule matches {name!r}. End the rules with ('.*', P()) to replicate the rest.")
        )

    return named_tree_map(spec_of, params)


def _mesh_shape(sizes: Sequence[int], names: Sequence[str], devices: int) -> tuple[int, ...]:
    known = math.prod(size for size in sizes if size > 0)
    shape = tuple(devices // known if size == -1 else size for size in sizes)
    is_well_formed = len(sizes) == len(names) and list(sizes).count(-1) <= 1 and min(shape, default=1) >= 1
    if not is_well_formed or math.prod(shape) != devices:
        raise ValueError(
            with_user_line(
                f"Axes {tuple(names)} of sizes {tuple(sizes)} do not make a mesh of the {devices} devices. "
                "Give each axis a size; one of them may be -1, for the rest."
            )
        )
    return shape


def create_mesh(
    axis_dims: Sequence[int] = (1, -1, 1, 1),
    axis_names: Sequence[str] = ("dp", "fsdp", "tp", "sp"),
    backend: str | None = None,
) -> Mesh:
    """A mesh of all the devices. One size may be -1, which takes what the others leave."""
    devices = cotan.devices(backend)
    return Mesh(
        mesh_utils.create_device_mesh(_mesh_shape(axis_dims, axis_names, len(devices)), devices), tuple(axis_names)
    )


def get_jax_mesh(axis_dims: str, names: Sequence[str]) -> Mesh:
    """A mesh with axes `names`, from text such as `"2,-1"` or `"dp:2,tp:-1"`. A leading `!` keeps the devices in order.

    Named sizes deal the devices out in the order of the text.
    """
    fields = [re.fullmatch(r"\s*(?:(\w+)\s*:)?\s*(-?\d+)\s*", part) for part in axis_dims.removeprefix("!").split(",")]
    parsed = [field.groups("") for field in fields if field]
    given = [name for name, _ in parsed] if ":" in axis_dims else list(names)
    if len(parsed) != len(fields) or sorted(given) != sorted(names):
        raise ValueError(
            with_user_line(f"{axis_dims!r} must give a size to each of {tuple(names)}, as in '2,-1' or 'dp:2,tp:-1'.")
        )
    devices = cotan.devices()
    shape = _mesh_shape([int(size) for _, size in parsed], given, len(devices))
    grid = np.reshape(np.array(devices), shape) if axis_dims.startswith("!") else mesh_utils.create_device_mesh(shape)
    return Mesh(grid.transpose([given.index(name) for name in names]), tuple(names))


def _mesh_in_force() -> Any:
    """The mesh of `set_mesh` or of `with mesh:`, or None. A bare spec is placed on it, which is how it is found."""
    try:
        with cotan.ensure_compile_time_eval():
            return cotan.device_put(np.float32(0), PartitionSpec()).sharding.mesh
    except RuntimeError:
        return None


def _axis_names(entry: Any) -> list[Any]:
    """The mesh axes in a spec, or in one of its entries."""
    if isinstance(entry, (tuple, list, PartitionSpec)):
        return [name for part in entry for name in _axis_names(part)]
    return [] if entry is None or entry is PartitionSpec.UNCONSTRAINED else [entry]


def with_sharding_constraint(x: Any, partition_specs: Any) -> Any:
    """`lax.with_sharding_constraint`, or just `x` unless a mesh is in force that has every axis the specs name."""
    mesh = _mesh_in_force() if get_abstract_mesh().empty else get_abstract_mesh()
    bare = [spec for spec in tree.leaves(partition_specs) if isinstance(spec, PartitionSpec)]
    if bare and (mesh is None or not set(_axis_names(bare)) <= set(mesh.axis_names)):
        return x
    return lax.with_sharding_constraint(x, partition_specs)


def _cast(x: Any, dtype: Any) -> Any:
    is_float = dtype is not None and all(jnp.issubdtype(kind, jnp.floating) for kind in (x.dtype, dtype))
    return x.astype(dtype) if is_float and x.dtype != dtype else x


def _shard(spec: Any, dtype: Any, mesh: Mesh | None, x: Any) -> Array:
    if not isinstance(spec, Sharding):
        if (mesh := _mesh_in_force() if mesh is None else mesh) is None:
            raise RuntimeError(
                with_user_line(f"There is no mesh to put {spec} on. Pass mesh=, or call this inside `with mesh:`.")
            )
        spec = NamedSharding(mesh, spec)
    if isinstance(x, Array):
        return cotan.device_put(_cast(x, dtype), spec)
    host = np.asarray(x)  # it is cast and copied a block at a time
    return cotan.make_array_from_callback(host.shape, spec, lambda index: _cast(host[index], dtype))


def _gather(dtype: Any, x: Any) -> Any:
    x = whole(x)
    return _cast(cotan.device_get(x) if isinstance(x, Array) else np.asarray(x), dtype)


def make_shard_and_gather_fns(specs: Any, dtype_specs: Any = None, mesh: Mesh | None = None) -> tuple[Any, Any]:
    """Two trees of functions: those that put a leaf on the mesh, and those that fetch it whole to the host.

    Both cast floats, and only floats, to `dtype_specs`: one dtype, or a tree of dtypes or arrays. The default mesh
    is the one in force now or, failing that, when a function is called.
    """
    mesh = _mesh_in_force() if mesh is None else mesh
    leaves, structure = tree.flatten(specs)
    wanted = structure.flatten_up_to(tree.broadcast(dtype_specs, specs, is_leaf=lambda x: x is None))
    dtypes = [None if x is None else jnp.result_type(x) for x in wanted]
    return (
        structure.unflatten([functools.partial(_shard, spec, dtype, mesh) for spec, dtype in zip(leaves, dtypes)]),
        structure.unflatten([functools.partial(_gather, dtype) for dtype in dtypes]),
    )


def standard_logical_axis_rules(act: int = 1, param: int = 1, additional_rules: AxisRules = ()) -> AxisRules:
    """A transformer's rules for a `("data", "model")` mesh, splitting activations and parameters along 1 or 2 axes."""
    if act not in (1, 2) or param not in (1, 2):
        raise ValueError(
            with_user_line(f"Activations and parameters are split along 1 or 2 axes, got act={act} and param={param}.")
        )
    embed = ["model"] * (act == 2) + ["data"] * (param == 2)
    return (
        ("batch", "data"),
        *((name, "model") for name in ("vocab", "mlp", "heads", "joined_kv")),
        *(("embed", axis) for axis in embed),
        *additional_rules,
    )


def logical_to_mesh_axes(logical_axes: Sequence[str | None], rules: AxisRules) -> PartitionSpec:
    """The spec of an array with these axes. Earlier rules win, a mesh axis serves once, and the rest are replicated."""
    names = [name for name in logical_axes if name is not None]
    if len(set(names)) != len(names):
        raise ValueError(
            with_user_line(f"The logical axes {tuple(logical_axes)} repeat a name. Give each axis its own.")
        )
    chosen: dict[str | None, Any] = {}
    for name, axes in rules:
        if name in names and name not in chosen and set(_axis_names(axes)).isdisjoint(_axis_names([*chosen.values()])):
            chosen[name] = axes
    return PartitionSpec(*map(chosen.get, logical_axes))


class DataLayout(NamedTuple):
    """Which of `num_shards` equal parts of each global batch this process loads, and whether it is the first to."""

    batch_size: int
    shard_id: int
    num_shards: int
    is_first_host_in_replica_set: bool


class PjitPartitioner:
    """A `("data", "model")` mesh whose model axis has `num_partitions` devices, with rules for logical axes."""

    def __init__(self, num_partitions: int = 1, logical_axis_rules: AxisRules | None = None) -> None:
        self.mesh = create_mesh((-1, num_partitions), ("data", "model"))
        self.logical_axis_rules = tuple(
            standard_logical_axis_rules() if logical_axis_rules is None else logical_axis_rules
        )

    def get_mesh_axes(self, logical_axes: Any) -> Any:
        """A tree of specs, from a tree that has each array's logical axes as a tuple or a spec of names."""

        def is_axes(x: Any) -> bool:
            return type(x) is tuple and all(name is None or isinstance(name, str) for name in x)

        return tree.map(lambda axes: logical_to_mesh_axes(axes, self.logical_axis_rules), logical_axes, is_leaf=is_axes)

    def partition(
        self,
        fn: Callable[..., Any],
        in_axis_resources: Any,
        out_axis_resources: Any,
        static_argnums: Any = (),
        donate_argnums: Any = (),
    ) -> Any:
        """`fn` jitted on the mesh, with its arguments and results laid out by two trees of specs. None replicates."""

        def placed(specs: Any) -> Any:
            return tree.map(
                lambda spec: NamedSharding(self.mesh, spec or PartitionSpec()), specs, is_leaf=lambda x: x is None
            )

        @functools.wraps(fn)
        def on_mesh(*args: Any) -> Any:
            with self.mesh:
                return fn(*args)

        return cotan.jit(
            on_mesh,
            in_shardings=placed(in_axis_resources),
            out_shardings=placed(out_axis_resources),
            static_argnums=static_argnums,
            donate_argnums=donate_argnums,
        )

    def get_data_layout(self, batch_size: int | None = None) -> DataLayout:
        """This process's share of a global batch, which by default has one example for each row of the mesh."""
        rows = [frozenset(device.process_index for device in row) for row in self.mesh.devices]
        batch_size = len(rows) if batch_size is None else batch_size
        if batch_size < 1 or batch_size % len(rows):
            raise ValueError(
                with_user_line(
                    f"The batch size must be a multiple of the mesh's {len(rows)} data shards, got {batch_size}."
                )
            )
        groups, own = list(dict.fromkeys(rows)), cotan.process_index()
        shard = next(number for number, group in enumerate(groups) if own in group)
        return DataLayout(batch_size, shard, len(groups), own == min(groups[shard]))
