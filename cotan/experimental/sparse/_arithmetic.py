"""Sums and products of BCOO arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike, Shape
from cotan.experimental.sparse import _layout, _ordering, _primitives
from cotan.experimental.sparse._base import is_sparse
from cotan.experimental.sparse._batched import product_params
from cotan.experimental.sparse._bcoo import BCOO, assembled, checked, entries_of, packed
from cotan.experimental.sparse._entries import take
from cotan.experimental.sparse._products import dense_shape, free_axes, product_shape
from cotan.experimental.sparse._shapes import bcoo_broadcast_in_dim, bcoo_squeeze, bcoo_transpose


def broadcast_to(mat: BCOO, shape: Shape) -> BCOO:
    if mat.shape == shape:
        return mat
    return bcoo_broadcast_in_dim(mat, shape=shape, broadcast_dimensions=range(len(shape) - mat.ndim, len(shape)))


def _same_entries(lhs: BCOO, rhs: BCOO) -> bool:
    return lhs.indices is rhs.indices and lhs.shape == rhs.shape


def add_sparse(lhs: BCOO, rhs: BCOO) -> BCOO:
    """The sum of arrays of one dtype. It lists the entries of both, unless they are known to be the same."""
    if _same_entries(lhs, rhs):
        return lhs._replace(data=lhs.data + rhs.data)
    shape = lax.broadcast_shapes(lhs.shape, rhs.shape)
    return packed(_ordering.joined(_layout.alike([broadcast_to(x, shape)._entries() for x in (lhs, rhs)])))


def bcoo_reduce_sum(mat: BCOO, *, axes: Sequence[int]) -> BCOO:
    """The sum over some axes. It only drops their indices, so the result may hold duplicates."""
    dense_shape(lambda x: lax.reduce_sum(x, axes), checked(mat).shape)
    return packed(_layout.reduced(mat._entries(), list(axes)))


def scaled(mat: BCOO, dense: Array, combine: Callable[[Array, Array], Array]) -> BCOO:
    """Multiply or divide each entry by the element of `dense` at its position, with broadcasting."""
    mat = broadcast_to(mat, lax.broadcast_shapes(mat.shape, dense.shape))
    if not dense.ndim:
        return mat._replace(data=combine(mat.data, dense))
    entries, dense = mat._entries(), jnp.expand_dims(dense, range(mat.ndim - dense.ndim))
    varying = [axis for axis in range(entries.first_dense) if dense.shape[axis] != 1]
    dense = lax.squeeze(dense, free_axes(entries.first_dense, varying))
    values = take(dense, entries.coordinates(varying), entries.valid)
    valid = lax.broadcast_in_dim(entries.valid, values.shape, range(entries.valid.ndim))
    return mat._replace(data=combine(entries.data, lax.select(valid, values, lax.full_like(values, 1))))


def bcoo_multiply_dense(sp_mat: BCOO, v: ArrayLike) -> Array:
    """The `data` of the elementwise product with a dense array, which has the indices of `sp_mat`."""
    dense = jnp.asarray(v)
    dense_shape(lambda x: jnp.broadcast_to(x, checked(sp_mat).shape), dense.shape)
    return scaled(sp_mat, dense, jnp.multiply).data


def bcoo_multiply_sparse(lhs: BCOO, rhs: BCOO) -> BCOO:
    """The elementwise product of two sparse arrays. With equal shapes it stores no more than the smaller does."""
    if _same_entries(checked(lhs), checked(rhs)) and lhs.unique_indices:
        return lhs._replace(data=lhs.data * rhs.data)
    shape = lax.broadcast_shapes(lhs.shape, rhs.shape)
    if lhs.shape == rhs.shape:
        few, many = sorted(_layout.alike([entries_of(lhs), entries_of(rhs)]), key=lambda entries: entries.nse)
        values, found = _ordering.look_up(many, few)
        return packed(few._replace(data=few.data * values).only(found))
    # Broadcasting is an outer product of the axes that only one operand has, batched over those that both have.
    factors, owned = [], []
    for x in (lhs, rhs):
        x = broadcast_to(x, (1,) * (len(shape) - x.ndim) + x.shape)
        owned.append([axis for axis, size in enumerate(shape) if x.shape[axis] == size])
        factors.append(bcoo_squeeze(x, dimensions=free_axes(len(shape), owned[-1])))
    shared = [axis for axis in owned[0] if axis in owned[1]]
    batch = [[axes.index(axis) for axis in shared] for axes in owned]
    product = bcoo_dot_general(*factors, dimension_numbers=(((), ()), batch))
    sources = shared + [axis for axes in owned for axis in axes if axis not in shared]
    return bcoo_transpose(product, permutation=[sources.index(axis) for axis in range(len(shape))])


def dense_times_sparse(product: Callable[..., Array], lhs: Any, rhs: Any, params: dict[str, Any]) -> Array:
    """A contraction whose sparse operand is on the right, from a `product` that takes it on the left."""
    summed, batch = params["dimension_numbers"]
    product_shape(jnp.shape(lhs), rhs.shape, (summed, batch))
    out = product(rhs, lhs, **params | {"dimension_numbers": (summed[::-1], batch[::-1])})
    start, end = len(batch[0]), rhs.ndim - len(summed[0])
    return lax.transpose(out, (*range(start), *range(end, out.ndim), *range(start, end)))


def bcoo_dot_general(
    lhs: Any,
    rhs: Any,
    *,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`lax.dot_general` where either operand may be a BCOO array. The result is sparse only if both are."""
    params = product_params(dimension_numbers, preferred_element_type)
    if is_sparse(lhs) and is_sparse(rhs):
        shape = product_shape(checked(lhs).shape, checked(rhs).shape, params["dimension_numbers"])
        buffers = lhs.data, lhs.indices, rhs.data, rhs.indices
        infos = {"lhs_spinfo": lhs._info, "rhs_spinfo": rhs._info}
        return assembled(_primitives.bcoo_spdot_general_p.bind(*buffers, **infos, **params), shape)
    if is_sparse(lhs):
        operands = checked(lhs).data, lhs.indices, jnp.asarray(rhs)
        return _primitives.bcoo_dot_general_p.bind(*operands, **params, lhs_spinfo=lhs._info)
    if is_sparse(rhs):
        return dense_times_sparse(bcoo_dot_general, lhs, rhs, params)
    return lax.dot_general(lhs, rhs, precision=precision, **params)


def bcoo_dot_general_sampled(A: ArrayLike, B: ArrayLike, indices: ArrayLike, *, dimension_numbers: Any) -> Array:
    """The elements of `lax.dot_general(A, B)` at BCOO indices, without computing the others."""
    numbers = product_params(dimension_numbers, None)["dimension_numbers"]
    return _primitives.bcoo_dot_general_sampled_p.bind(*map(jnp.asarray, (A, B, indices)), dimension_numbers=numbers)
