"""Unitary similarity transforms, to Schur, Hessenberg and tridiagonal form."""

from collections.abc import Callable
from typing import Any

from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import ShapedArray
from cotan._core.typing import ArrayLike
from cotan.lax.linalg._base import MatrixPrimitive, Results, nan_unless, square_size, succeeded
from cotan.lax.linalg._lapack import INT, Output, Scratch, Updated, Workspace, lapack
from cotan.lax.linalg._matrix import is_complex, part, transposed


class Schur(MatrixPrimitive):
    multiple_results = True
    iterative = True

    def results(self, a: ShapedArray, *, compute_schur_vectors: bool, sort_eig_vals: bool, **params: Any) -> Results:
        square_size(self.name, a.shape)
        if sort_eig_vals:
            raise NotImplementedError("schur cannot sort the eigenvalues. Pass sort_eig_vals=False.")
        return [(a.shape, a.dtype)] * (1 + compute_schur_vectors)

    def single(self, a: Array, *, compute_schur_vectors: bool, **params: Any) -> list[Array]:
        n, dtype = a.shape[0], a.dtype
        unused = Scratch(n, INT)  # stands for the arguments that only sorting reads
        values = [Scratch(n, dtype)] * (1 if is_complex(a) else 2)
        vectors = Output((n, n) if compute_schur_vectors else (1, 1), dtype)
        work = Workspace(dtype), *[Scratch(n, dtypes.to_real(dtype))] * is_complex(a), unused
        head = "V" if compute_schur_vectors else "N", "N", unused, n, Updated(transposed(a)), n, unused
        t, q, info = lapack("gees", dtype, *head, *values, vectors, n, *work)
        return nan_unless(succeeded(info), [transposed(t), transposed(q)][: 1 + compute_schur_vectors])


class Hessenberg(MatrixPrimitive):
    multiple_results = True

    def results(self, a: ShapedArray) -> Results:
        return [(a.shape, a.dtype), ((max(square_size(self.name, a.shape) - 1, 0),), a.dtype)]

    def single(self, a: Array) -> list[Array]:
        n, dtype = a.shape[0], a.dtype
        packed, taus, _ = lapack(
            "gehrd", dtype, n, 1, n, Updated(transposed(a)), n, Output((n,), dtype), Workspace(dtype)
        )
        return [transposed(packed), part(taus, 0, 0, n - 1)]


class Tridiagonal(MatrixPrimitive):
    multiple_results = True

    def results(self, a: ShapedArray, *, lower: bool) -> Results:
        n, real_dtype = square_size(self.name, a.shape), dtypes.to_real(a.dtype)
        if n == 0:
            raise TypeError("tridiagonal needs a matrix with at least one row.")
        return [(a.shape, a.dtype), ((n,), real_dtype), ((n - 1,), real_dtype), ((n - 1,), a.dtype)]

    def single(self, a: Array, *, lower: bool) -> list[Array]:
        n, dtype = a.shape[0], a.dtype
        outputs = *[Output((n,), dtypes.to_real(dtype))] * 2, Output((n,), dtype)
        args = "L" if lower else "U", n, Updated(transposed(a)), n, *outputs, Workspace(dtype)
        packed, d, e, taus, _ = lapack("sytrd", dtype, *args)
        return [transposed(packed), d, part(e, 0, 0, n - 1), part(taus, 0, 0, n - 1)]


schur_p = Schur("schur")
hessenberg_p = Hessenberg("hessenberg")
tridiagonal_p = Tridiagonal("tridiagonal")


def schur(
    x: ArrayLike,
    *,
    compute_schur_vectors: bool = True,
    sort_eig_vals: bool = False,
    select_callable: Callable[..., Any] | None = None,
) -> tuple[Array, Array]:
    """`t` and a unitary `q` with `x == q @ t @ q.conj().T`. A real `t` has a 2 by 2 block for each conjugate pair."""
    return schur_p.bind(
        x,
        compute_schur_vectors=bool(compute_schur_vectors),
        sort_eig_vals=sort_eig_vals,
        select_callable=select_callable,
    )


def hessenberg(a: ArrayLike) -> tuple[Array, Array]:
    """The upper Hessenberg form of `a` with the reflectors that give it stored below, and their scale factors."""
    return hessenberg_p.bind(a)


def tridiagonal(a: ArrayLike, *, lower: bool = True) -> tuple[Array, Array, Array, Array]:
    """Make a Hermitian matrix tridiagonal: the reflectors, the diagonal, the off-diagonal and the scale factors."""
    return tridiagonal_p.bind(a, lower=bool(lower))
