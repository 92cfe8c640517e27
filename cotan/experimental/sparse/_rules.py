"""What each primitive does when an operand is sparse. A rule takes the primitive's operands and parameters."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import lax
from cotan._core.array import ArrayImpl, typeof
from cotan._core.primitive import Primitive
from cotan.experimental.sparse import _arithmetic, _products, _shapes
from cotan.experimental.sparse._base import densified, is_sparse, refuse
from cotan.experimental.sparse._batched import Batched
from cotan.experimental.sparse._bcoo import BCOO, bcoo_fromdense, bcoo_sum_duplicates, packed
from cotan.experimental.sparse._bcsr import BCSR, as_bcoo, bcsr_dot_general, bcsr_sum_duplicates
from cotan.experimental.sparse._entries import whole
from cotan.experimental.sparse._primitives import todense_p
from cotan.lax._arithmetic import add_any_p

Rule = Callable[..., Any]


def _deduplicated(x: Any) -> Any:
    """What a function that is not linear must be applied to."""
    if x.unique_indices:
        return x
    return bcoo_sum_duplicates(x, x.nse) if isinstance(x, BCOO) else bcsr_sum_duplicates(x, x.nse)


def _linear(primitive: Primitive, x: Batched, **params: Any) -> Batched:
    return x._replace(data=primitive.bind(x.data, **params))


def _keeps_zero(primitive: Primitive, x: Batched, **params: Any) -> Batched:
    return _linear(primitive, _deduplicated(x), **params)


def _integer_pow(x: Batched, *, y: int) -> Batched:
    if y <= 0:
        refuse(NotImplementedError, f"A sparse array to the power {y} is not sparse. Call `sparse.todense` first.")
    return _keeps_zero(lax.integer_pow_p, x, y=y)


def _convert(x: Batched, **params: Any) -> Batched:
    exact = x.dtype.kind != "b" and np.can_cast(x.dtype, params["new_dtype"])
    return (_linear if exact else _keeps_zero)(lax.convert_element_type_p, x, **params)


def _add(lhs: Any, rhs: Any, **params: Any) -> Any:
    if is_sparse(lhs) and is_sparse(rhs):
        return _arithmetic.add_sparse(lhs, rhs)
    mat, dense = (lhs, rhs) if is_sparse(lhs) else (rhs, lhs)
    if lax.broadcast_shapes(mat.shape, dense.shape) != dense.shape:
        refuse(
            NotImplementedError,
            f"The sum of {mat} and a dense array of shape {dense.shape} would be larger than either. "
            "Call `sparse.todense` first.",
        )
    return lax.add(mat.todense(), dense)


def _sub(lhs: Any, rhs: Any, **params: Any) -> Any:
    return _add(lhs, _linear(lax.neg_p, rhs) if is_sparse(rhs) else lax.neg(rhs))


def _mul(lhs: Any, rhs: Any, **params: Any) -> Any:
    if is_sparse(lhs) and is_sparse(rhs):
        return _arithmetic.bcoo_multiply_sparse(lhs, rhs)
    mat, dense = (lhs, rhs) if is_sparse(lhs) else (rhs, lhs)
    return _arithmetic.scaled(mat, dense, functools.partial(lax.mul_p.bind, **params))


def _select(which: Any, *cases: Any) -> Any:
    """A choice between an array and zero, which is also what a product with a boolean mask is."""
    zero, x = cases[0], cases[-1]
    if len(cases) != 2 or which.dtype != bool or type(zero) is not ArrayImpl or zero.ndim or zero.item() != 0:
        refuse(NotImplementedError, "`where` is sparse only if its last argument is 0. Call `sparse.todense` first.")
    if is_sparse(which):
        return _mul(_convert(which, new_dtype=x.dtype, weak_type=False, sharding=None), x)
    return _arithmetic.scaled(x, which, lambda data, kept: lax.select_n_p.bind(kept, zero, data))


def _div(lhs: Any, rhs: Any, **params: Any) -> Any:
    if is_sparse(rhs):
        refuse(NotImplementedError, "Division by a sparse array is not sparse. Call `sparse.todense` first.")
    return _arithmetic.scaled(lhs if typeof(lhs.data).kind in "fc" else _deduplicated(lhs), rhs, lax.div)


def _reduce_sum(x: BCOO, *, axes: Any, **params: Any) -> Any:
    out = _arithmetic.bcoo_reduce_sum(x, axes=axes)
    return out if out.ndim else out.todense()


def _concatenate(*operands: Any, dimension: int) -> BCOO:
    parts = [x if is_sparse(x) else bcoo_fromdense(x, nse=x.size) for x in operands]
    return _shapes.bcoo_concatenate(parts, dimension=dimension)


def _conv(lhs: Any, rhs: Any, **params: Any) -> BCOO:
    shape = _products.dense_shape(functools.partial(lax.conv_general_dilated_p.bind, **params), lhs.shape, rhs.shape)
    left, right = (x._entries() if is_sparse(x) else whole(x) for x in (lhs, rhs))
    return packed(_products.convolved(left, right, shape, params))


def _gather(x: Any, indices: Any, **params: Any) -> Any:
    return (_shapes.bcoo_gather if is_sparse(x) else lax.gather)(x, densified(indices), **params)


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Any) -> Any:
    if not is_sparse(x):
        return lax.dynamic_slice_p.bind(x, *map(densified, starts), slice_sizes=slice_sizes)
    return _shapes.clipped_window(x, list(map(densified, starts)), slice_sizes)


def _on_coordinates(rule: Rule) -> Rule:
    """A rule for BCOO arrays as one for BCSR too. The result is compressed again where it can be."""

    def converted(*args: Any, **params: Any) -> Any:
        out = rule(*map(as_bcoo, args), **params)
        compressed = not any(isinstance(x, BCOO) for x in args)
        return BCSR.from_bcoo(out) if compressed and isinstance(out, BCOO) and out.n_sparse == 2 else out

    return converted


_LINEAR = (lax.neg_p, lax.real_p, lax.imag_p, lax.conj_p, lax.copy_p)
_KEEP_ZERO = (
    lax.abs_p, lax.asin_p, lax.asinh_p, lax.atan_p, lax.atanh_p, lax.bessel_i1e_p, lax.cbrt_p, lax.ceil_p, lax.erf_p,
    lax.expm1_p, lax.floor_p, lax.log1p_p, lax.round_p, lax.sign_p, lax.sin_p, lax.sinh_p, lax.sqrt_p, lax.square_p,
    lax.tan_p, lax.tanh_p,
)  # fmt: skip
_ON_COORDINATES: dict[Primitive, Rule] = {
    lax.add_p: _add,
    add_any_p: _add,
    lax.sub_p: _sub,
    lax.mul_p: _mul,
    lax.select_n_p: _select,
    lax.div_p: _div,
    lax.reduce_sum_p: _reduce_sum,
    lax.concatenate_p: _concatenate,
    lax.conv_general_dilated_p: _conv,
    lax.gather_p: _gather,
    lax.dynamic_slice_p: _dynamic_slice,
    lax.broadcast_in_dim_p: _shapes.bcoo_broadcast_in_dim,
    lax.reshape_p: _shapes.bcoo_reshape,
    lax.rev_p: _shapes.bcoo_rev,
    lax.slice_p: _shapes.bcoo_slice,
    lax.squeeze_p: _shapes.bcoo_squeeze,
    lax.transpose_p: _shapes.bcoo_transpose,
}
RULES: dict[Primitive, Rule] = {
    **{primitive: functools.partial(_linear, primitive) for primitive in _LINEAR},
    **{primitive: functools.partial(_keeps_zero, primitive) for primitive in _KEEP_ZERO},
    **{primitive: _on_coordinates(rule) for primitive, rule in _ON_COORDINATES.items()},
    lax.integer_pow_p: _integer_pow,
    lax.convert_element_type_p: _convert,
    lax.dot_general_p: bcsr_dot_general,
    todense_p: lambda x, tree: x.todense(),
}
