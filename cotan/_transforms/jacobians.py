"""Whole Jacobians and Hessians: a derivative mapped over the standard basis."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray
from cotan._core.tree import tree_flatten, tree_leaves
from cotan._transforms import autodiff
from cotan._transforms.autodiff import ArgNums
from cotan._transforms.boundary import check_callable, transformed
from cotan._transforms.vmap import vmap
from cotan.lax._convert import convert


def _starts(avals: Sequence[ShapedArray]) -> list[int]:
    return list(itertools.accumulate((aval.size for aval in avals), initial=0))


def _basis(avals: Sequence[ShapedArray]) -> list[Any]:
    """The columns of an identity matrix that belong to each array, shaped `(total size, *its shape)`."""
    *starts, total = _starts(avals)
    blocks = []
    for start, aval in zip(starts, avals):
        rows, columns = (lax.broadcasted_iota(np.int32, (total, aval.size), axis) for axis in (0, 1))
        ones = lax.eq(rows, lax.add(columns, np.int32(start)) if start else columns)
        blocks.append(lax.reshape(lax.convert_element_type(ones, aval.dtype), (total, *aval.shape)))
    return blocks


def _blocks(x: Any, like: Any, axis: int, avals: Sequence[ShapedArray]) -> list[Any]:
    """Cut an axis that runs over the basis into a piece for each array, and give each piece that array's shape.

    `x` holds tangents or cotangents of `like`, and the pieces are weakly typed if that is.
    """
    found, weak = typeof(x), typeof(like).weak_type
    if found.kind in "fc" and found.weak_type != weak:
        x = convert(x, found.dtype, weak)
    blocks: list[Any] = []
    for start, aval in zip(_starts(avals), avals):
        shape = (*found.shape[:axis], *aval.shape, *found.shape[axis + 1 :])
        if found.kind == "0":
            blocks.append(np.zeros(shape, dtypes.float0))
        else:
            blocks.append(lax.reshape(lax.slice_in_dim(x, start, start + aval.size, axis=axis), shape))
    return blocks


def jacfwd(
    fun: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """The Jacobian of `fun`, a column at a time by forward mode. Best when there are fewer inputs than outputs."""
    check_callable(fun)
    positions = autodiff.as_argnums(argnums)

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = autodiff.function_of(fun, positions, args, kwargs)
        way_out = "For a holomorphic function pass holomorphic=True; for any other, use jax.jvp."
        autodiff.check_dtypes("jacfwd", "inputs", chosen, holomorphic, "f", way_out)
        inputs, in_tree = tree_flatten(chosen[0] if isinstance(positions, int) else chosen)
        avals = [typeof(x) for x in inputs]
        outputs, aux = [], []

        def column(*tangents: Any) -> Any:
            tangent = in_tree.unflatten(tangents)
            value, derivative, *rest = autodiff.jvp(
                partial, chosen, (tangent,) if isinstance(positions, int) else tangent, has_aux
            )
            if holomorphic:
                autodiff.check_dtypes("jacfwd", "outputs", value, True, "c", "")
            outputs.extend(tree_leaves(value))  # these depend on no tangent, so they are not batched
            aux.extend(rest)
            return derivative

        columns, out_tree = tree_flatten(vmap(column, out_axes=-1, axis_size=_starts(avals)[-1])(*_basis(avals)))
        blocks = [_blocks(x, output, x.ndim - 1, avals) for x, output in zip(columns, outputs)]
        result = out_tree.unflatten(map(in_tree.unflatten, blocks))
        return (result, aux[0]) if has_aux else result

    return transformed(fun, jacobian, "The Jacobian")


def jacrev(
    fun: Callable[..., Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """The Jacobian of `fun`, a row at a time by reverse mode. Best when there are fewer outputs than inputs."""
    check_callable(fun)
    positions = autodiff.as_argnums(argnums)

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = autodiff.function_of(fun, positions, args, kwargs)
        autodiff.check_reverse_inputs("jacrev", chosen, holomorphic, allow_int)
        value, pullback, *aux = autodiff.vjp(partial, *chosen, has_aux=has_aux)
        autodiff.check_reverse_outputs("jacrev", value, holomorphic)
        outputs, out_tree = tree_flatten(value)
        avals = [typeof(x) for x in outputs]
        rows = vmap(pullback.pull, axis_size=_starts(avals)[-1])(_basis(avals))
        in_tree = tree_flatten(rows[0] if isinstance(positions, int) else rows)[1]
        blocks = [_blocks(x, primal, 0, avals) for x, primal in zip(tree_leaves(rows), tree_leaves(chosen))]
        result = out_tree.unflatten(in_tree.unflatten(block[i] for block in blocks) for i in range(len(outputs)))
        return (result, aux[0]) if has_aux else result

    return transformed(fun, jacobian, "The Jacobian")


def jacobian(
    fun: Callable[..., Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """Another name for `jacrev`."""
    return jacrev(fun, argnums, has_aux, holomorphic, allow_int)


def hessian(
    fun: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """The second derivatives of `fun`, by forward mode over reverse mode."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
