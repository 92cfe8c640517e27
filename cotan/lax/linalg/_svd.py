"""The singular value decomposition."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.avals import ShapedArray
from cotan._core.sizes import is_symbolic, min_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax.linalg._base import MatrixPrimitive, Results, nan_unless, succeeded
from cotan.lax.linalg._eigen import index_range, inverse_gaps
from cotan.lax.linalg._lapack import INT, Output, Scratch, Updated, Workspace, check_size, lapack, wrapper
from cotan.lax.linalg._matrix import (
    adjoint,
    as_column,
    as_row,
    cast,
    conj,
    diagonal,
    eye,
    is_complex,
    matmul,
    on_diagonal,
    part,
    real,
    transposed,
    where,
)


class SvdAlgorithm(enum.Enum):
    """A preference among methods for `svd`. Cotan uses divide and conquer for all but `QR`."""

    DEFAULT = "default"
    QR = "QR"
    JACOBI = "Jacobi"
    POLAR = "polar"
    DIVIDE_AND_CONQUER = "divide_and_conquer"


def _reciprocal_or_zero(x: Array) -> Array:
    return where(x == 0, 0, 1 / where(x == 0, 1, x))


class Svd(MatrixPrimitive):
    """The results are `s` and then, if asked for, `u` and `vh`."""

    multiple_results = True
    iterative = True

    def results(self, a: ShapedArray, *, full_matrices: bool, compute_uv: bool, **params: Any) -> Results:
        (m, n), k = a.shape, min_dim(*a.shape)
        if params["subset_by_index"] not in (None, (0, k)):
            raise NotImplementedError(
                "The svd primitive computes every singular value. Use lax.linalg.svd for a subset."
            )
        if not compute_uv:
            return [((k,), dtypes.to_real(a.dtype))]
        if not is_symbolic(m, n):
            check_size(self.name, _real_workspace(m, n))
        shapes = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
        return [((k,), dtypes.to_real(a.dtype)), *[(shape, a.dtype) for shape in shapes]]

    def when_empty(self, avals: Sequence[ShapedArray], *args: Array, **params: Any) -> list[Array]:
        return [*super().when_empty(avals[:1]), *[eye(aval.shape, aval.dtype) for aval in avals[1:]]]

    def direct(self, a: np.ndarray, *, full_matrices: bool, compute_uv: bool, **params: Any) -> list[np.ndarray] | None:
        routine = "gesvd" if params["algorithm"] is SvdAlgorithm.QR else "gesdd"
        best = wrapper(f"{routine}_lwork", a.dtype)(*a.shape, compute_uv, full_matrices)[0]
        u, s, vh, info = wrapper(routine, a.dtype)(a, compute_uv, full_matrices, int(best.real * (1 + 2**-22)) + 1)
        return None if info else [s, u, vh] if compute_uv else [s]

    def single(self, a: Array, **params: Any) -> list[Array]:
        (m, n), k, dtype = a.shape, min(a.shape), a.dtype
        (_, real_dtype), *vectors = self.results(a.aval, **params)
        u_shape, vh_shape = [shape for shape, _ in vectors] or [(1, 1), (1, 1)]
        job = "N" if not vectors else "A" if params["full_matrices"] else "S"
        outputs = (
            Output((k,), real_dtype),
            Output(u_shape[::-1], dtype),
            u_shape[0],
            Output(vh_shape[::-1], dtype),
            vh_shape[0],
        )
        real_work = [Scratch(_real_workspace(m, n) if vectors else 7 * k, real_dtype)] * is_complex(a)
        args = m, n, Updated(transposed(a)), m, *outputs, Workspace(dtype), *real_work
        if params["algorithm"] is SvdAlgorithm.QR:
            _, s, u, vh, info = lapack("gesvd", dtype, job, job, *args)
        else:
            _, s, u, vh, info = lapack("gesdd", dtype, job, *args, Scratch(8 * k, INT))
        return nan_unless(succeeded(info), [s, transposed(u), transposed(vh)] if vectors else [s])

    def derivative(self, a: Array, da: Any, **params: Any) -> tuple[list[Array], list[Any]]:
        m, n = a.shape[-2:]
        if params["compute_uv"] and params["full_matrices"] and m != n:
            raise NotImplementedError(
                with_user_line(
                    "The extra singular vectors of a matrix that is not square are arbitrary, so they have no "
                    "derivative. Pass full_matrices=False."
                )
            )
        s, u, vh = self.bind(a, **params | {"full_matrices": False, "compute_uv": True})
        da, v = to_array(da), adjoint(vh)
        mapped = matmul(da, v)
        if not params["compute_uv"]:
            return [s], [real(lax.reduce_sum(conj(u) * mapped, (a.ndim - 2,)))]
        # U^H dU and V^H dV are skew-Hermitian. Their sum comes from the Hermitian part of U^H dA V, over the gaps
        # between singular values, and their difference from the skew part, over the sums.
        change = matmul(adjoint(u), mapped)
        together = (change + adjoint(change)) * cast(inverse_gaps(s) / 2, a.dtype)
        apart = (change - adjoint(change)) * cast(_reciprocal_or_zero(as_row(s) + as_column(s)) / 2, a.dtype)
        # A pair of complex vectors has a free phase, all of which goes to U.
        phase = where(on_diagonal(apart.shape), apart, 0)
        du, dv = matmul(u, together + apart + phase), matmul(v, together - apart + phase)
        if m > n:
            du += (mapped - matmul(u, change)) / cast(as_row(s), a.dtype)
        if m < n:
            dv += (matmul(adjoint(da), u) - matmul(v, adjoint(change))) / cast(as_row(s), a.dtype)
        return [s, u, vh], [real(diagonal(change)), du, adjoint(dv)]


def _real_workspace(m: int, n: int) -> int:
    """What `gesdd` needs to find complex singular vectors, which also bounds its needs for real ones."""
    k = min(m, n)
    return max(5 * k * k + 7 * k, 2 * max(m, n) * k + 2 * k * k + k)


svd_p = Svd("svd")


def svd(
    x: ArrayLike,
    *,
    full_matrices: bool = True,
    compute_uv: bool = True,
    subset_by_index: tuple[int, int] | None = None,
    algorithm: SvdAlgorithm | None = None,
) -> Any:
    """`(u, s, vh)` with `x == (u * s) @ vh` and `s` descending, or `s` alone without `compute_uv`."""
    s, *vectors = svd_p.bind(
        x, full_matrices=bool(full_matrices), compute_uv=bool(compute_uv), subset_by_index=None, algorithm=algorithm
    )
    if subset_by_index is not None and (ends := index_range(subset_by_index, s.shape[-1])) != (0, s.shape[-1]):
        if full_matrices and compute_uv:
            raise ValueError(with_user_line("subset_by_index needs full_matrices=False."))
        s, vectors = part(s, -1, *ends), [part(v, axis, *ends) for v, axis in zip(vectors, (-1, -2))]
    return (vectors[0], s, vectors[1]) if compute_uv else s
