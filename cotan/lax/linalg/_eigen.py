"""Eigenvalues and eigenvectors, of Hermitian and of general matrices."""

import enum
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.avals import ShapedArray
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax.linalg._base import MatrixPrimitive, Results, nan_unless, square_size, succeeded
from cotan.lax.linalg._lapack import INT, Output, Scratch, Updated, Workspace, check_size, lapack, wrapper
from cotan.lax.linalg._lu import solve
from cotan.lax.linalg._matrix import (
    adjoint,
    as_column,
    as_row,
    cast,
    conj,
    diagonal,
    iota,
    is_complex,
    matmul,
    on_diagonal,
    padded,
    part,
    real,
    symmetrized,
    transposed,
    tril,
    triu,
    where,
)


class EighImplementation(enum.Enum):
    """A preference among methods for `eigh`. Cotan uses LAPACK's divide and conquer for all of them."""

    QR = "qr"
    JACOBI = "jacobi"
    QDWH = "qdwh"


class EigImplementation(enum.Enum):
    """A preference among libraries for `eig`. Cotan uses LAPACK for all of them."""

    CUSOLVER = "cusolver"
    MAGMA = "magma"
    LAPACK = "lapack"


def inverse_gaps(values: Array) -> Array:
    """`1 / (values[j] - values[i])` at row `i` and column `j`, and zero on the diagonal."""
    gaps = as_row(values) - as_column(values)
    same = on_diagonal(gaps.shape)
    return where(same, 0, 1 / where(same, 1, gaps))


def _column_sums(x: Array) -> Array:
    return lax.reduce_sum(x, (x.ndim - 2,))


class Eigvalsh(MatrixPrimitive):
    """The eigenvalues of a Hermitian matrix alone, which take a fraction of the time that the vectors do."""

    iterative = True
    vectors = False

    def results(self, a: ShapedArray, **params: Any) -> Results:
        n = square_size("eigh", a.shape)
        if params.get("subset_by_index") not in (None, (0, n)):
            raise NotImplementedError("The eigh primitive computes every eigenvalue. Use lax.linalg.eigh for a subset.")
        check_size("eigh", (2 * n * n + 6 * n + 1) * self.vectors)
        return [*[(a.shape, a.dtype)] * self.vectors, ((n,), dtypes.to_real(a.dtype))]

    def used_part(self, x: Array, **params: Any) -> Array:
        return tril(x) if params["lower"] else triu(x)

    def direct(self, a: np.ndarray, *, lower: bool, **params: Any) -> list[np.ndarray] | None:
        work = {} if self.vectors else {"lwork": 66 * len(a) + 1}  # room for the blocked reduction
        w, v, info = wrapper("syevd", a.dtype)(a, self.vectors, lower, **work)
        return None if info else [v, w] if self.vectors else [w]

    def single(self, a: Array, *, lower: bool, **params: Any) -> list[Array]:
        n, dtype, real_dtype = a.shape[0], a.dtype, dtypes.to_real(a.dtype)
        options = "V" if self.vectors else "N", "L" if lower else "U"
        work = Workspace(dtype), *[Workspace(real_dtype)] * is_complex(a), Workspace(INT)
        v, w, info = lapack("syevd", dtype, *options, n, Updated(transposed(a)), n, Output((n,), real_dtype), *work)
        return nan_unless(succeeded(info), [transposed(v), w] if self.vectors else [w])

    def derivative(self, a: Array, da: Any, **params: Any) -> tuple[Any, Any]:
        v, w = eigh(a, lower=params["lower"], symmetrize_input=False)
        return w, real(_column_sums(conj(v) * matmul(to_array(da), v)))


class Eigh(Eigvalsh):
    multiple_results = True
    vectors = True

    def derivative(self, a: Array, da: Any, **params: Any) -> tuple[Any, Any]:
        v, w = self.bind(a, **params)
        change = matmul(adjoint(v), matmul(to_array(da), v))
        return [v, w], [matmul(v, cast(inverse_gaps(w), a.dtype) * change), real(diagonal(change))]


def _unpack_pairs(packed: Array, imaginary: Array) -> Array:
    """Complex vectors from LAPACK's real rows, in which a conjugate pair shares a real and an imaginary part."""
    first, second = as_column(imaginary > 0), as_column(imaginary < 0)
    previous, following = padded(packed, 0, 1, -1), padded(packed, 0, -1, 1)
    return lax.complex(where(second, previous, packed), where(first, following, where(second, -packed, 0)))


def _normalized_tangent(v: Array, dv: Array) -> Array:
    """Add to each column of `dv` the multiple of `v` that keeps `v` a unit vector whose largest entry is real."""
    size, rows = lax.abs(lax.stop_gradient(v)), iota(v.shape, -2)
    axis = (v.ndim - 2,)
    largest = rows == as_row(lax.reduce_min(where(size == as_row(lax.reduce_max(size, axis)), rows, v.shape[-1]), axis))
    stretch = lax.real(_column_sums(conj(v) * dv))
    turn = lax.imag(_column_sums(where(largest, dv, 0))) / lax.real(_column_sums(where(largest, v, 0)))
    return dv - v * as_row(lax.complex(stretch, turn))


class Eig(MatrixPrimitive):
    multiple_results = True
    iterative = True

    def results(self, a: ShapedArray, **params: Any) -> Results:
        n, dtype = square_size(self.name, a.shape), dtypes.to_complex(a.dtype)
        return [((n,), dtype), *[(a.shape, dtype)] * sum(self._sides(params))]

    def _sides(self, params: dict[str, Any]) -> tuple[bool, bool]:
        return params["compute_left_eigenvectors"], params["compute_right_eigenvectors"]

    def direct(self, a: np.ndarray, **params: Any) -> list[np.ndarray] | None:
        import scipy.linalg

        sides = self._sides(params)
        try:
            results = scipy.linalg.eig(a, None, *sides, check_finite=False)
        except np.linalg.LinAlgError:
            return None
        return list(results) if any(sides) else [results]

    def single(self, a: Array, **params: Any) -> list[Array]:
        n, dtype, sides = a.shape[0], a.dtype, self._sides(params)
        left, right = (Output((n, n) if wanted else (1,), dtype) for wanted in sides)
        head = *["V" if wanted else "N" for wanted in sides], n, Updated(transposed(a)), n, Output((n,), dtype)
        tail = left, n, right, n, Workspace(dtype)
        if is_complex(a):
            _, w, *both, info = lapack("geev", dtype, *head, *tail, Scratch(2 * n, dtypes.to_real(dtype)))
            vectors = [v for v, wanted in zip(both, sides) if wanted]
        else:
            _, w, imaginary, *both, info = lapack("geev", dtype, *head, Output((n,), dtype), *tail)
            w, vectors = (
                lax.complex(w, imaginary),
                [_unpack_pairs(v, imaginary) for v, wanted in zip(both, sides) if wanted],
            )
        return nan_unless(succeeded(info), [w, *map(transposed, vectors)])

    def derivative(self, a: Array, da: Any, **params: Any) -> tuple[list[Array], list[Any]]:
        left, right = self._sides(params)
        if (left or right) and not params["enable_eigvec_derivs"]:
            raise NotImplementedError(
                with_user_line(
                    "The derivatives of a general matrix's eigenvectors hold only where its eigenvalues are distinct. "
                    "Ask for them with lax.linalg.eig(..., enable_eigvec_derivs=True), or use eigvals or eigh."
                )
            )
        w, *vectors = self.bind(a, **params | {"compute_right_eigenvectors": True})
        v = vectors[-1]
        change = solve(v, matmul(cast(to_array(da), v.dtype), v))
        results, tangents = [w], [diagonal(change)]
        if left:
            # The left eigenvectors are the right ones of the adjoint.
            adjoint_change = solve(vectors[0], matmul(adjoint(cast(to_array(da), v.dtype)), vectors[0]))
            results.append(vectors[0])
            tangents.append(_normalized_tangent(vectors[0], matmul(vectors[0], inverse_gaps(conj(w)) * adjoint_change)))
        if right:
            results.append(v)
            tangents.append(_normalized_tangent(v, matmul(v, inverse_gaps(w) * change)))
        return results, tangents


eigvalsh_p = Eigvalsh("eigvalsh")
eigh_p = Eigh("eigh")
eig_p = Eig("eig")


def index_range(subset_by_index: Any, count: int) -> tuple[int, int]:
    """The checked ends of a range of eigenvalues or singular values."""
    if len(subset_by_index) != 2 or not 0 <= subset_by_index[0] < subset_by_index[1] <= count:
        raise ValueError(
            with_user_line(
                f"subset_by_index must be (start, end) with 0 <= start < end <= {count}, got {subset_by_index}."
            )
        )
    return int(subset_by_index[0]), int(subset_by_index[1])


def eigh(
    x: ArrayLike,
    *,
    lower: bool = True,
    symmetrize_input: bool = True,
    sort_eigenvalues: bool = True,
    subset_by_index: tuple[int, int] | None = None,
    implementation: EighImplementation | None = None,
) -> tuple[Array, Array]:
    """The eigenvectors, as columns, and the ascending eigenvalues of a Hermitian matrix."""
    x = symmetrized(to_array(x)) if symmetrize_input else x
    v, w = eigh_p.bind(
        x, lower=bool(lower), sort_eigenvalues=bool(sort_eigenvalues), subset_by_index=None, algorithm=implementation
    )
    if subset_by_index is None:
        return v, w
    start, end = index_range(subset_by_index, w.shape[-1])
    return part(v, -1, start, end), part(w, -1, start, end)


def eig(
    x: ArrayLike,
    *,
    compute_left_eigenvectors: bool = True,
    compute_right_eigenvectors: bool = True,
    enable_eigvec_derivs: bool = False,
    implementation: EigImplementation | None = None,
    use_magma: bool | None = None,
) -> list[Array]:
    """The complex eigenvalues of a square matrix, then its left and right eigenvectors if they are asked for."""
    return eig_p.bind(
        x,
        compute_left_eigenvectors=bool(compute_left_eigenvectors),
        compute_right_eigenvectors=bool(compute_right_eigenvectors),
        enable_eigvec_derivs=bool(enable_eigvec_derivs),
        implementation=implementation,
    )
