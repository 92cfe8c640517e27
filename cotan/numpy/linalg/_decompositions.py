"""Factorisations with NumPy's arguments and results."""

from typing import Any, NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax.linalg._eigen import eigvalsh_p, index_range
from cotan.lax.linalg._matrix import adjoint, as_row, part, symmetrized, transposed, where
from cotan.lax.linalg._qr import geqrf_p
from cotan.numpy._promotion import to_inexact_array


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower triangular `l` with `l @ l.conj().T == a`, or its adjoint. NaN if `a` is not positive definite."""
    factor = lax.linalg.cholesky(to_inexact_array("cholesky", a), symmetrize_input=symmetrize_input)
    return adjoint(factor) if upper else factor


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """An orthonormal `Q` and an upper triangular `R` with `Q @ R == a`.

    `"complete"` makes `Q` square, `"r"` gives only `R`, and `"raw"` gives the transposed reflectors and their scales.
    """
    a = to_inexact_array("qr", a)
    if mode == "raw":
        packed, taus = geqrf_p.bind(a)
        return QRResult(transposed(packed), taus)
    if mode not in ("reduced", "r", "full", "complete"):
        raise ValueError(with_user_line(f"Unsupported QR mode {mode!r}. Use 'reduced', 'complete', 'r' or 'raw'."))
    q, r = lax.linalg.qr(a, full_matrices=mode == "complete")
    return r if mode == "r" else QRResult(q, r)


def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and right eigenvectors of a square matrix, always complex."""
    return EigResult(*lax.linalg.eig(to_inexact_array("eig", a), compute_left_eigenvectors=False))


def eigvals(a: ArrayLike) -> Array:
    """The eigenvalues of a square matrix, always complex."""
    a = to_inexact_array("eigvals", a)
    return lax.linalg.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=False)[0]


def _is_lower(triangle: str | None) -> bool:
    if triangle not in (None, "L", "U"):
        raise ValueError(with_user_line(f"UPLO must be one of None, 'L', or 'U', got {triangle!r}."))
    return triangle != "U"


def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """Ascending eigenvalues, and eigenvectors, of the Hermitian part of `a`, or else of its `UPLO` triangle."""
    v, w = lax.linalg.eigh(to_inexact_array("eigh", a), lower=_is_lower(UPLO), symmetrize_input=symmetrize_input)
    return EighResult(w, v)


def eigvalsh(a: ArrayLike, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """The ascending eigenvalues of a Hermitian matrix."""
    a = to_inexact_array("eigvalsh", a)
    return eigvalsh_p.bind(symmetrized(a) if symmetrize_input else a, lower=_is_lower(UPLO))


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """`U`, the descending singular values `S` and `Vh`, with `(U * S) @ Vh == a`; or `S` alone without `compute_uv`."""
    a = to_inexact_array("svd", a)
    if not hermitian:
        result = lax.linalg.svd(a, full_matrices=full_matrices, compute_uv=compute_uv, subset_by_index=subset_by_index)
        return SVDResult(*result) if compute_uv else result
    w, v = eigh(a) if compute_uv else (eigvalsh(a), a)
    ends = (0, w.shape[-1]) if subset_by_index is None else index_range(subset_by_index, w.shape[-1])
    order = part(jnp.argsort(lax.abs(w), axis=-1)[..., ::-1], -1, *ends)
    w = jnp.take_along_axis(w, order, -1)
    if not compute_uv:
        return lax.abs(w)
    u = jnp.take_along_axis(v, as_row(order), -1)
    return SVDResult(u, lax.abs(w), adjoint(where(as_row(w < 0), -u, u)))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values of a matrix, in descending order."""
    return svd(x, compute_uv=False)
