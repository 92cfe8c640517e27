"""Changing arrays' shardings: at the edges of a jitted function, on request, and between kinds of mesh axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.array import Array, is_array_like, typeof
from cotan._core.avals import ShapedArray, ShapeDtypeStruct
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import merge, partition
from cotan._core.mesh import AxisType, axes_as, get_abstract_mesh, with_devices
from cotan._core.sharding import UNCONSTRAINED, NamedSharding, PartitionSpec, entry_names, spec_names
from cotan._core.source import with_user_line
from cotan._core.tree import tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan._transforms.boundary import transformed
from cotan._transforms.jit_arguments import Selection
from cotan.lax._placement import sharding_constraint_p, with_shardings


def constrained(function: Callable[..., Any], static: Selection, in_shardings: PyTree, out_shardings: PyTree) -> Any:
    """The function that `jit` traces when it is given shardings."""
    in_shardings = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings

    @functools.wraps(function, updated=())
    def with_constraints(*args: Any, **kwargs: Any) -> Any:
        if tree_leaves(in_shardings):
            places = static.places(args, kwargs)
            is_static = [position in places for position in range(len(args))]
            dynamic, fixed = partition(is_static, args)
            dynamic = with_shardings(tuple(dynamic), in_shardings, "jit's in_shardings")
            args = tuple(merge(is_static, dynamic, fixed))
        return with_shardings(function(*args, **kwargs), out_shardings, "jit's out_shardings")

    return with_constraints


def described_results(jaxpr: ClosedJaxpr) -> list[ShapeDtypeStruct]:
    """A program's results, with the shardings that their types show or that `out_shardings` has stated."""
    stated: dict[Any, NamedSharding] = {}

    def visit(body: ClosedJaxpr) -> None:
        for eqn in body.eqns:
            if eqn.primitive is sharding_constraint_p:
                stated[eqn.outvars[0]] = eqn.params["sharding"]
            elif eqn.primitive.name == "jit" and not set(eqn.outvars).isdisjoint(body.outvars):
                visit(eqn.params["jaxpr"])
                pairs = zip(eqn.outvars, eqn.params["jaxpr"].outvars)
                stated.update({outer: stated[inner] for outer, inner in pairs if inner in stated})

    def described(atom: Any) -> ShapeDtypeStruct:
        aval, sharding = atom.aval, stated.get(atom)
        if sharding is None or sharding.mesh.explicit_axes or UNCONSTRAINED in tuple(sharding.spec):
            sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
        return ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

    visit(jaxpr)
    return list(map(described, jaxpr.outvars))


def split_as_mapped(outputs: list[Any], out_axes: Sequence[Any], args: Sequence[Any], in_axes: Sequence[Any]) -> Any:
    """The results of a `vmap`, whose mapped axis lies on the explicit mesh axes that split it in the arguments."""

    def mapped(values: Sequence[Any], axes: Sequence[Any]) -> list[tuple[int, Any, int]]:
        arrays = [(n, x, at) for n, (x, at) in enumerate(zip(values, axes)) if isinstance(x, Array) and type(at) is int]
        return [(n, x, at) for n, x, at in arrays if type(x.aval) is ShapedArray]

    split = [(x.aval._sharding, axis) for _, x, axis in mapped(args, in_axes) if x.aval._sharding is not None]
    for sharding, names in [(x, entry_names(x.spec[axis])) for x, axis in split if x.spec[axis]][:1]:
        for n, x, axis in mapped(outputs, out_axes):
            spec = x.aval.sharding.spec
            if spec[axis] is None and set(names).isdisjoint(spec_names(spec)):
                entries = [UNCONSTRAINED if entry is None else entry for entry in spec]
                entries[axis] = names
                outputs[n] = sharding_constraint_p.bind(x, sharding=sharding.update(spec=entries))
    return outputs


def reshard(xs: PyTree, out_shardings: PyTree) -> PyTree:
    """The same values with other shardings. Over the mesh's `Explicit` axes, that changes their types."""
    return with_shardings(xs, out_shardings, "reshard")


def _relabelled(x: Any) -> Any:
    """An array where it is, but typed for the mesh in force."""
    if not is_array_like(x) or typeof(x)._sharding is None:
        return x
    entries = [entry_names(entry) or UNCONSTRAINED for entry in typeof(x).sharding.spec]
    mesh = with_devices(get_abstract_mesh(), getattr(getattr(x, "_sharding", None), "mesh", None))
    return sharding_constraint_p.bind(x, sharding=NamedSharding(mesh, PartitionSpec(*entries)))


def _switched(caller: str, axes: Any, kind: AxisType, *shardings: Any) -> Any:
    mesh = get_abstract_mesh()
    if mesh.empty:
        mesh = next((x.mesh for x in tree_leaves(shardings) if isinstance(x, NamedSharding)), mesh)
    names = [x for x in mesh.axis_names if x not in mesh.manual_axes] if axes is None else entry_names(axes)
    if mesh.empty or not set(names) <= set(mesh.axis_names) - set(mesh.manual_axes):
        raise ValueError(with_user_line(f"{caller} needs a mesh in force with unmapped axes {axes}, but has {mesh}."))
    return axes_as(mesh, names, kind)


def auto_axes(f: Callable[..., Any] | None = None, /, *, axes: Any = None, out_sharding: PyTree = None) -> Any:
    """`f`, with the partitioner choosing shardings over `axes` (by default all). The results get `out_sharding`.

    `out_sharding` may be given here or, as a keyword, in each call.
    """
    if f is None:
        return functools.partial(auto_axes, axes=axes, out_sharding=out_sharding)

    def automatic(*args: Any, out_sharding: PyTree = out_sharding, **kwargs: Any) -> Any:
        if out_sharding is None:
            raise TypeError(with_user_line("auto_axes needs an `out_sharding`, as an option or in the call."))
        with _switched("auto_axes", axes, AxisType.Auto, out_sharding):
            results = f(*tree_map(_relabelled, args), **tree_map(_relabelled, kwargs))
        return reshard(results, out_sharding)

    return transformed(f, automatic, "The automatically partitioned version")


def explicit_axes(f: Callable[..., Any] | None = None, /, *, axes: Any = None, in_sharding: PyTree = None) -> Any:
    """`f`, with shardings over `axes` (by default all) shown in its types. The arguments get `in_sharding`.

    `in_sharding` may be given here or, as a keyword, in each call.
    """
    if f is None:
        return functools.partial(explicit_axes, axes=axes, in_sharding=in_sharding)

    def explicit(*args: Any, in_sharding: PyTree = in_sharding, **kwargs: Any) -> Any:
        if in_sharding is None:
            raise TypeError(with_user_line("explicit_axes needs an `in_sharding`, as an option or in the call."))
        with _switched("explicit_axes", axes, AxisType.Explicit):
            results = f(*reshard(args, in_sharding), **kwargs)
        return tree_map(_relabelled, results)

    return transformed(f, explicit, "The explicitly sharded version")
