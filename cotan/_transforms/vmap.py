"""`vmap`, as users call it."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from cotan._core import hooks
from cotan._core.array import typeof
from cotan._core.sizes import as_size
from cotan._core.source import with_user_line
from cotan._core.tree import PyTreeDef, broadcast_prefix, leaf_paths, tree_flatten, tree_leaves
from cotan._core.typing import PyTree
from cotan._transforms import ragged
from cotan._transforms.boundary import check_callable, transformed
from cotan.interpreters import batching


def _is_spec(x: Any) -> bool:
    return x is None or type(x) in batching.spec_types


def _check_specs(name: str, axes: PyTree) -> None:
    if not all(type(axis) is int or _is_spec(axis) for axis in tree_leaves(axes, _is_spec)):
        raise TypeError(
            with_user_line(f"vmap {name} must be an int, None, or a container with those as leaves, but got {axes}.")
        )


def axis_for_each_leaf(name: str, axes: PyTree, treedef: PyTreeDef) -> list[Any]:
    """Spread an argument such as "vmap in_axes", which may be a prefix of the tree, over its leaves."""
    if type(axes) is int or axes is None:
        return [axes] * treedef.num_leaves
    try:
        return broadcast_prefix(axes, treedef, _is_spec)
    except ValueError:
        raise ValueError(
            with_user_line(
                f"{name} specification must be a tree prefix of the corresponding value, "
                f"got specification {axes} for value tree {treedef}."
            )
        ) from None


def _argument_name(in_tree: PyTreeDef, position: int) -> str:
    path = leaf_paths(in_tree)[position]
    return ("args" if path.startswith("[0]") else "kwargs") + path[3:]


def _described(x: Any) -> Any:
    return getattr(x, "aval", x) if batching.is_vmappable(x) else typeof(x)


def mapped_size(caller: str, leaves: Sequence[Any], specs: Sequence[Any], in_tree: PyTreeDef, axis_size: Any) -> Any:
    """The one size that all the mapped axes have."""
    sizes: dict[int, int] = {}
    for position, (x, axis) in enumerate(zip(leaves, specs)):
        if type(x) is batching.Jumble:
            sizes[position] = x.aval.length
        elif type(axis) is int and (not batching.is_vmappable(x) or hasattr(x, "shape")):
            shape = x.shape if batching.is_vmappable(x) else typeof(x).shape
            if not -len(shape) <= axis < len(shape):
                raise ValueError(
                    with_user_line(
                        f"{caller} was requested to map its argument along axis {axis}, which implies that its rank "
                        f"should be at least {axis + 1 if axis >= 0 else -axis}, but is only {len(shape)} (the shape "
                        f"of {_argument_name(in_tree, position)} is {shape}). Give it None in in_axes to share it."
                    )
                )
            sizes[position] = shape[axis]
    distinct = set(sizes.values()) | ({axis_size} if type(axis_size) is int else set())
    if len(distinct) > 1:
        lines = [f"  * axis_size is {axis_size}"] if axis_size is not None else []
        for size, count in collections.Counter(sizes.values()).most_common():
            position = next(position for position, found in sizes.items() if found == size)
            lines.append(
                f"  * {count} of size {size}, such as axis {specs[position]} of {_argument_name(in_tree, position)}, "
                f"which is {_described(leaves[position])}"
            )
        raise ValueError(
            with_user_line(f"{caller} got inconsistent sizes for array axes to be mapped:\n" + "\n".join(lines))
        )
    if axis_size is None and not distinct:
        raise ValueError(with_user_line(f"{caller} must have at least one non-None value in in_axes, or an axis_size."))
    return distinct.pop() if axis_size is None else axis_size


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: Any = None,
    spmd_axis_name: Any = None,
    sum_match: bool = False,
) -> Callable[..., Any]:
    """Map `fun` over an axis of its arguments, with array operations in place of a loop.

    `in_axes` and `out_axes` say which axis is mapped, None for none, and may be prefixes of the arguments' and the
    result's trees. Keyword arguments are mapped along axis 0. `axis_name` lets collectives such as `lax.psum` name the
    axis, and `axis_size` gives its size when no argument does. With `sum_match`, an output of axis None is summed.
    """
    check_callable(fun)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if not (type(in_axes) is int or _is_spec(in_axes) or isinstance(in_axes, tuple)):
        raise TypeError(
            with_user_line(
                "vmap in_axes must be an int, None, or a tuple of entries corresponding to the positional arguments "
                f"passed to the function, but got {in_axes}."
            )
        )
    _check_specs("in_axes", in_axes)
    _check_specs("out_axes", out_axes)
    if axis_size is not None and type(axis_size) not in batching.make_iota_handlers:
        axis_size = as_size(axis_size)
        if axis_size < 0:
            raise ValueError(with_user_line(f"vmap axis_size cannot be negative, but got {axis_size}."))
    if spmd_axis_name is not None and not isinstance(spmd_axis_name, tuple):
        spmd_axis_name = (spmd_axis_name,)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        if type(in_axes) is tuple and len(in_axes) != len(args):
            raise ValueError(
                with_user_line(
                    "vmap in_axes must be an int, None, or a tuple of entries corresponding to the positional "
                    f"arguments passed to the function, but got len(in_axes)={len(in_axes)}, len(args)={len(args)}"
                )
            )
        leaves, in_tree = tree_flatten((args, kwargs), batching.is_vmappable)
        specs = axis_for_each_leaf("vmap in_axes", in_axes, in_tree.children()[0])
        specs += [0] * (len(leaves) - len(specs))
        size = mapped_size("vmap", leaves, specs, in_tree, axis_size)
        out_trees = []

        def flat(*elements: Any) -> list[Any]:
            positional, keywords = in_tree.unflatten(elements)
            outputs, out_tree = tree_flatten(fun(*positional, **keywords), batching.is_vmappable)
            out_trees.append(out_tree)
            return outputs

        def destinations() -> list[Any]:
            return axis_for_each_leaf("vmap out_axes", out_axes, out_trees[0])

        axis_data = batching.AxisData(axis_name, size, spmd_axis_name)
        apply = ragged.map_ragged if ragged.is_ragged(leaves, specs) else batching.map_elements
        outputs = apply(flat, axis_data, leaves, specs, destinations, sum_match)
        if hooks.meshes_exist:
            from cotan._transforms.resharding import split_as_mapped

            outputs = split_as_mapped(list(outputs), destinations(), leaves, specs)
        return out_trees[0].unflatten(outputs)

    return transformed(fun, mapped, "The vectorised version")
