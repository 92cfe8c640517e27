"""The QR factorisation, and products with the Householder reflectors that it is made of."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.avals import ShapedArray
from cotan._core.sizes import min_dim
from cotan._core.typing import ArrayLike
from cotan.interpreters import ad
from cotan.lax.linalg._base import MatrixPrimitive, Results
from cotan.lax.linalg._lapack import INT, Output, Scratch, Updated, Workspace, lapack, wrapper
from cotan.lax.linalg._lu import permute_rows, solve
from cotan.lax.linalg._matrix import (
    adjoint,
    as_column,
    cast,
    eye,
    iota,
    is_complex,
    join,
    matmul,
    on_diagonal,
    part,
    real,
    resized,
    transposed,
    tril,
    triu,
    where,
)
from cotan.lax.linalg._triangular import triangular_solve

_BLOCK = 64  # columns of workspace that let LAPACK use its blocked code


class Geqrf(MatrixPrimitive):
    """R in the upper triangle with the reflectors below it, and their scale factors."""

    multiple_results = True

    def results(self, a: ShapedArray) -> Results:
        return [(a.shape, a.dtype), ((min_dim(*a.shape),), a.dtype)]

    def direct(self, a: np.ndarray) -> list[np.ndarray]:
        return wrapper("geqrf", a.dtype)(a, _BLOCK * a.shape[1])[:2]

    def single(self, a: Array) -> list[Array]:
        (m, n), dtype = a.shape, a.dtype
        taus = Output((min(m, n),), dtype)
        packed, taus, _ = lapack("geqrf", dtype, m, n, Updated(transposed(a)), m, taus, Workspace(dtype))
        return [transposed(packed), taus]


class Geqp3(MatrixPrimitive):
    """`geqrf` with column pivoting, which also gives the columns' order."""

    multiple_results = True
    iterative = True  # a NaN would upset the search for a pivot

    def results(self, a: ShapedArray) -> Results:
        return [(a.shape, a.dtype), ((min_dim(*a.shape),), a.dtype), (a.shape[1:], INT)]

    def when_empty(self, avals: Sequence[ShapedArray], *args: Array, **params: Any) -> list[Array]:
        return [*super().when_empty(avals[:2]), iota(avals[2].shape, -1)]

    def single(self, a: Array) -> list[Array]:
        (m, n), dtype = a.shape, a.dtype
        outputs = Output((n,), INT), Output((min(m, n),), dtype)
        work = Workspace(dtype), *[Scratch(2 * n, dtypes.to_real(dtype))] * is_complex(a)
        packed, order, taus, _ = lapack("geqp3", dtype, m, n, Updated(transposed(a)), m, *outputs, *work)
        return [transposed(packed), taus, order - 1]


def _reflect(a: Array, taus: Array, c: Array, conjugate_transpose: bool) -> Array:
    """`q @ c` in a form that has a derivative: the reflectors Y make up `q = I - Y T Y^H`, for a triangular T."""
    k = taus.shape[-1]
    y = part(a, -1, 0, k)
    y = where(on_diagonal(y.shape), 1, tril(y))
    scales = as_column(taus)
    t = triangular_solve(
        scales * matmul(adjoint(y), y), scales * eye((*taus.shape, k), a.dtype), left_side=True, unit_diagonal=True
    )
    return c - matmul(y, matmul(adjoint(t) if conjugate_transpose else t, matmul(adjoint(y), c)))


def _tangent(function: Callable[..., Array], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    return ad.jvp_flat(lambda *args: [function(*args)], primals, tangents)[1][0]


class HouseholderProduct(MatrixPrimitive):
    ranks = (2, 1)

    def results(self, a: ShapedArray, taus: ShapedArray) -> Results:
        if not a.shape[0] >= a.shape[1] >= taus.size:
            raise ValueError(
                f"householder_product needs rows >= columns >= reflectors, got {a.shape} and {taus.shape}."
            )
        return [(a.shape, a.dtype)]

    def when_empty(self, avals: Sequence[ShapedArray], *args: Array, **params: Any) -> list[Array]:
        return [eye(avals[0].shape, avals[0].dtype)]

    def direct(self, a: np.ndarray, taus: np.ndarray) -> list[np.ndarray]:
        return wrapper("orgqr", a.dtype)(a, taus, _BLOCK * a.shape[1])[:1]

    def single(self, a: Array, taus: Array) -> list[Array]:
        m, n = a.shape
        q, _ = lapack("orgqr", a.dtype, m, n, taus.size, Updated(transposed(a)), m, taus, Workspace(a.dtype))
        return [transposed(q)]

    def derivative(self, a: Array, taus: Array, *tangents: Any) -> tuple[Array, Any]:
        identity = eye(a.shape, a.dtype)
        return self.bind(a, taus), _tangent(lambda a, taus: _reflect(a, taus, identity, False), (a, taus), tangents)


class Ormqr(MatrixPrimitive):
    ranks = (2, 1, 2)

    def results(self, a: ShapedArray, taus: ShapedArray, c: ShapedArray, *, left: bool, transpose: bool) -> Results:
        if c.shape[0 if left else 1] != a.shape[0] or taus.size > min_dim(*a.shape):
            raise ValueError(
                f"ormqr cannot apply {taus.size} reflectors from shape {a.shape} on the {'left' if left else 'right'} "
                f"of shape {c.shape}."
            )
        return [(c.shape, c.dtype)]

    def when_empty(self, avals: Sequence[ShapedArray], *args: Array, **params: Any) -> list[Array]:
        return [args[2]]

    def single(self, a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> list[Array]:
        options = "L" if left else "R", "N" if not transpose else "C" if is_complex(a) else "T"
        # The routine writes to the reflectors while it works.
        operands = Updated(transposed(a)), a.shape[0], taus, Updated(transposed(c)), c.shape[0]
        return [transposed(lapack("ormqr", a.dtype, *options, *c.shape, taus.size, *operands, Workspace(a.dtype))[1])]

    def derivative(self, *args: Any, **params: Any) -> tuple[Array, Any]:
        def product(a: Array, taus: Array, c: Array) -> Array:
            if params["left"]:
                return _reflect(a, taus, c, params["transpose"])
            return adjoint(_reflect(a, taus, adjoint(c), not params["transpose"]))

        return self.bind(*args[:3], **params), _tangent(product, args[:3], args[3:])


def _complement_tangent(q: Array, dq: Array) -> Array:
    """The tangent of the columns that complete a thin `q`. With Z = Q21 inv(Q11 - I), they are E2 + (Q - E1) Z^H."""
    n = q.shape[-1]
    shifted = q - eye(q.shape, q.dtype)
    corner = adjoint(part(shifted, -2, 0, n))
    z = solve(corner, adjoint(part(q, -2, n)))
    dz = solve(corner, adjoint(part(dq, -2, n)) - matmul(adjoint(part(dq, -2, 0, n)), z))
    return matmul(dq, z) + matmul(shifted, dz)


class Qr(MatrixPrimitive):
    multiple_results = True
    composed = True

    def results(self, a: ShapedArray, *, pivoting: bool, full_matrices: bool, use_magma: Any) -> Results:
        m, n = a.shape
        k = m if full_matrices else min_dim(m, n)
        return [((m, k), a.dtype), ((k, n), a.dtype), *[((n,), INT)] * pivoting]

    def single(self, a: Array, *, pivoting: bool, full_matrices: bool, use_magma: Any) -> list[Array]:
        m = a.shape[-2]
        k = m if full_matrices else min_dim(*a.shape[-2:])
        packed, taus, *order = (geqp3_p if pivoting else geqrf_p).bind(a)
        return [householder_product(resized(packed, m, k), taus), triu(part(packed, -2, 0, k)), *order]

    def derivative(self, a: Array, da: Any, **params: Any) -> tuple[list[Array], list[Any]]:
        results = full_q, full_r, *order = self.bind(a, **params)
        k = min_dim(*a.shape[-2:])
        q, r = part(full_q, -1, 0, k), part(full_r, -2, 0, k)
        da = transposed(permute_rows(transposed(to_array(da)), order[0])) if order else to_array(da)
        # Q^H dA inv(R) is a skew-Hermitian Q^H dQ plus an upper triangle with a real diagonal.
        scaled = triangular_solve(part(r, -1, 0, k), part(da, -1, 0, k))
        mixed = matmul(adjoint(q), scaled)
        below = tril(mixed, -1)
        skew = below - adjoint(below)
        if is_complex(a):
            skew = where(on_diagonal(skew.shape), mixed - cast(real(mixed), a.dtype), skew)
        dq = scaled + matmul(q, skew - mixed)
        dr = matmul(mixed - skew, r) if k == a.shape[-1] else matmul(adjoint(q), da) - matmul(skew, r)
        if q.shape != full_q.shape:
            dq = join([dq, _complement_tangent(q, dq)], -1)
        return results, [dq, resized(triu(dr), *full_r.shape[-2:]), *map(ad.Zero.from_primal_value, order)]


geqrf_p = Geqrf("geqrf")
geqp3_p = Geqp3("geqp3")
householder_product_p = HouseholderProduct("householder_product")
ormqr_p = Ormqr("ormqr")
qr_p = Qr("qr")


def qr(x: ArrayLike, *, pivoting: bool = False, full_matrices: bool = True, use_magma: bool | None = None) -> Any:
    """A unitary `q` and an upper triangular `r` with `q @ r == x`; `pivoting` adds `p`, for `q @ r == x[:, p]`."""
    return tuple(qr_p.bind(x, pivoting=bool(pivoting), full_matrices=bool(full_matrices), use_magma=use_magma))


def householder_product(a: ArrayLike, taus: ArrayLike) -> Array:
    """The first columns of the product of the reflectors that lie below the diagonal of `a`."""
    return householder_product_p.bind(a, taus)


def ormqr(a: ArrayLike, taus: ArrayLike, c: ArrayLike, *, left: bool = True, transpose: bool = False) -> Array:
    """Multiply `c` by the product of the reflectors in `a`, or by its adjoint, without forming it."""
    return ormqr_p.bind(a, taus, c, left=bool(left), transpose=bool(transpose))
