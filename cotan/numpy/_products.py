"""Products of vectors, matrices and tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.config import settings
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike
from cotan.interpreters.batching import moveaxis
from cotan.lax._shapes import common_shape
from cotan.lax._typed import cast
from cotan.numpy._einsum import contract_labelled
from cotan.numpy._promotion import as_arrays, convert, promote_args, promote_dtypes, reject_out

__all__ = ["cross", "dot", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "vdot", "vecdot", "vecmat"]

_NO_AXES = ((), ())


def _factors(name: str, a: Any, b: Any, preferred: DTypeLike) -> tuple[Array, Array, DType, bool]:
    """The two operands as arrays, with the dtype and the weakness of their product."""
    if not (isinstance(a, Array) and isinstance(b, Array)):
        a, b = as_arrays(name, a, b)
    if preferred is not None:
        return a, b, dtypes.checked(preferred), False
    left, right = a.aval, b.aval
    if left.dtype is right.dtype and not (left.weak_type and right.weak_type):
        return a, b, left.dtype, False
    dtype, weak = dtypes.result_type(a, b, return_weak_type_flag=True)
    return cast(a, dtype), cast(b, dtype), dtype, weak


def _product(a: Array, b: Array, dtype: DType, weak: bool, summed: Any, precision: Any, batch: Any = _NO_AXES) -> Array:
    if precision is None and a.aval.dtype is b.aval.dtype and settings.jax_default_matmul_precision is None:
        out = lax.dot_general_p.bind(
            a, b, dimension_numbers=(summed, batch), precision=None, preferred_element_type=dtype, out_sharding=None
        )
    else:
        out = lax.dot_general(a, b, (summed, batch), precision, dtype)
    return out if out.aval.weak_type == weak else convert(out, dtype, weak)


def _stacked_product(
    a: Array, b: Array, dtype: DType, weak: bool, cores: tuple[str, str, str], precision: Any
) -> Array:
    """Contract the last axes, which `cores` labels for both operands and the result, broadcasting the others."""
    stacks = a.shape[: a.ndim - len(cores[0])], b.shape[: b.ndim - len(cores[1])]
    depths = len(stacks[0]), len(stacks[1]), len(common_shape(*stacks))
    left, right, output = ((*range(-depth, 0), *core) for depth, core in zip(depths, cores))

    def product(x: Array, y: Array, numbers: Any) -> Array:
        return _product(x, y, dtype, weak, numbers[0], precision, numbers[1])

    return contract_labelled((a, b), (left, right), output, product, dtype)


def _conjugate(x: Array) -> Array:
    return lax.conj(x) if x.aval.kind == "c" else x


def _times(a: Array, b: Array) -> Array:
    return lax.bitwise_and(a, b) if a.aval.kind == "b" else lax.mul(a, b)


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """The matrix product, `a @ b`. Leading axes broadcast; a vector is a row on the left, a column on the right."""
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding, matmul, a, b, precision=precision, preferred_element_type=preferred_element_type
        )
    x, y, dtype, weak = _factors("matmul", a, b, preferred_element_type)
    left, right = x.aval.shape, y.aval.shape
    if not left or not right:
        raise ValueError(
            with_user_line(f"matmul needs operands with at least one axis, got shapes {left} and {right}.")
        )
    summed = (len(left) - 1,), (max(len(right) - 2, 0),)
    if len(right) <= 2 or len(left) == 1 or left[-1] != right[-2]:  # `dot_general` reports the mismatch
        return _product(x, y, dtype, weak, summed, precision)
    if left[:-2] == right[:-2]:
        batch = tuple(range(len(left) - 2))
        return _product(x, y, dtype, weak, summed, precision, (batch, batch))
    return _stacked_product(x, y, dtype, weak, ("ij", "jk", "ik"), precision)


def dot(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """Sum products over the last axis of `a` and the last but one (or only) axis of `b`. A scalar just multiplies."""
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding, dot, a, b, precision=precision, preferred_element_type=preferred_element_type
        )
    x, y, dtype, weak = _factors("dot", a, b, preferred_element_type)
    left, right = x.aval.ndim, y.aval.ndim
    return _product(x, y, dtype, weak, ((left - 1,), (max(right - 2, 0),)) if left and right else _NO_AXES, precision)


def inner(
    a: ArrayLike, b: ArrayLike, *, precision: lax.PrecisionLike = None, preferred_element_type: DTypeLike = None
) -> Array:
    """Sum products over the last axis of each operand, for every pair of their other positions."""
    x, y, dtype, weak = _factors("inner", a, b, preferred_element_type)
    return _product(x, y, dtype, weak, ((x.ndim - 1,), (y.ndim - 1,)) if x.ndim and y.ndim else _NO_AXES, precision)


def vdot(
    a: ArrayLike, b: ArrayLike, *, precision: lax.PrecisionLike = None, preferred_element_type: DTypeLike = None
) -> Array:
    """The dot product of the flattened operands, with the first conjugated."""
    x, y, dtype, weak = _factors("vdot", a, b, preferred_element_type)
    x, y = lax.reshape(_conjugate(x), (x.size,)), lax.reshape(y, (y.size,))
    return _product(x, y, dtype, weak, ((0,), (0,)), precision)


def tensordot(
    a: ArrayLike,
    b: ArrayLike,
    axes: int | Sequence[int] | Sequence[Sequence[int]] = 2,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """Sum products over a pair of lists of axes, or over the last `axes` axes of `a` and the first of `b`."""
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding, tensordot, a, b, axes, precision=precision, preferred_element_type=preferred_element_type
        )
    x, y, dtype, weak = _factors("tensordot", a, b, preferred_element_type)
    pair: list[Any]
    if isinstance(axes, (int, np.integer)):
        if axes > min(x.ndim, y.ndim):
            raise TypeError(with_user_line(f"tensordot cannot sum {axes} axes of shapes {x.shape} and {y.shape}."))
        pair = [range(x.ndim - axes, x.ndim), range(axes)]
    elif isinstance(axes, (list, tuple)) and len(axes) == 2:
        pair = [(side,) if np.ndim(side) == 0 else side for side in axes]
    else:
        raise TypeError(with_user_line(f"tensordot's axes must be an int, or a pair of ints or of lists; got {axes}."))
    if len(pair[0]) != len(pair[1]):
        raise TypeError(with_user_line(f"tensordot needs as many axes of one operand as of the other, got {axes}."))
    summed = tuple(tuple(canonicalize_axis(axis, z.ndim) for axis in side) for side, z in zip(pair, (x, y)))
    return _product(x, y, dtype, weak, summed, precision)


def _generalised(
    name: str, a: Any, b: Any, cores: tuple[str, str, str], precision: Any = None, preferred: Any = None
) -> Array:
    x, y, dtype, weak = _factors(name, a, b, preferred)
    if x.ndim < len(cores[0]) or y.ndim < len(cores[1]) or x.shape[-1] != y.shape[-len(cores[1])]:
        raise ValueError(
            with_user_line(
                f"{name} needs shapes that end in ({cores[0]}) and ({cores[1]}), got {x.shape} and {y.shape}."
            )
        )
    return _stacked_product(x, y, dtype, weak, cores, precision)


def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """Dot products along `axis`, with the first operand conjugated. The other axes broadcast."""
    a, b = (moveaxis(x, canonicalize_axis(axis, x.ndim), -1) for x in as_arrays("vecdot", x1, x2))
    return _generalised("vecdot", _conjugate(a), b, ("n", "n", ""), precision, preferred_element_type)


def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """A stack of matrices times a stack of vectors."""
    return _generalised("matvec", x1, x2, ("mn", "n", "m"))


def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """A stack of conjugated vectors times a stack of matrices."""
    a, b = as_arrays("vecmat", x1, x2)
    return _generalised("vecmat", _conjugate(a), b, ("n", "nm", "m"))


def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Array:
    """The matrix of products of each element of `a` with each of `b`."""
    reject_out("outer", out)
    x, y = promote_dtypes(a, b, name="outer")
    return _times(lax.reshape(x, (x.size, 1)), lax.reshape(y, (1, y.size)))


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: blocks shaped like `b`, each scaled by an element of `a`."""
    x, y = promote_dtypes(a, b, name="kron")
    ndim = max(x.ndim, y.ndim)
    left, right = ((1,) * (ndim - z.ndim) + z.shape for z in (x, y))
    blocks = lax.reshape(x, [size for n in left for size in (n, 1)])
    within = lax.reshape(y, [size for n in right for size in (1, n)])
    return lax.reshape(_times(blocks, within), [m * n for m, n in zip(left, right)])


def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """The cross product of vectors of 3 elements, or of 2 with the third taken as zero. Two of those give a scalar."""
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = promote_dtypes(a, b, name="cross")
    axisa, axisb = canonicalize_axis(axisa, x.ndim), canonicalize_axis(axisb, y.ndim)
    if x.shape[axisa] not in (2, 3) or y.shape[axisb] not in (2, 3):
        raise ValueError(
            with_user_line(f"Dimension must be either 2 or 3 for cross product; got {x.shape}, {y.shape}.")
        )
    u, v = ([lax.index_in_dim(z, i, at, False) for i in range(z.shape[at])] for z, at in ((x, axisa), (y, axisb)))

    def minor(i: int, j: int) -> Array:
        return lax.sub(lax.mul(*promote_args("cross", u[i], v[j])), lax.mul(*promote_args("cross", u[j], v[i])))

    if len(u) == len(v) == 2:
        return minor(0, 1)
    for parts in (u, v):
        parts += [lax.full_like(parts[0], 0)] if len(parts) == 2 else []
    components = [minor(1, 2), minor(2, 0), minor(0, 1)]
    return convert(lax.stack(components, canonicalize_axis(axisc, components[0].ndim + 1)), x.dtype)
