"""Factorisations with SciPy's arguments and results."""

from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sizes import min_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._shapes import common_shape
from cotan.lax.linalg._lu import permute_rows
from cotan.lax.linalg._matrix import (
    adjoint,
    as_column,
    as_row,
    cast,
    conj,
    diagonal,
    eye,
    iota,
    matmul,
    offsets,
    on_diagonal,
    padded,
    part,
    real,
    stretch,
    symmetrized,
    transposed,
    tril,
    triu,
    where,
)
from cotan.lax.linalg._qr import geqp3_p, geqrf_p
from cotan.lax.linalg._tridiagonal import eigh_tridiagonal_p
from cotan.numpy._promotion import as_arrays, promote_dtypes_complex, promote_dtypes_inexact, to_inexact_array
from cotan.numpy.linalg._inverses import square_matrix
from cotan.scipy._arguments import check_option


def same_batch(*matrices: Array) -> list[Array]:
    """Matrices with their batch axes broadcast together."""
    batch = common_shape(*[x.shape[:-2] for x in matrices])
    return [stretch(x, batch + x.shape[-2:]) for x in matrices]


def cholesky(a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The upper or lower Cholesky factor, from that triangle of `a`. NaN if `a` is not positive definite."""
    a = square_matrix("cholesky", a)
    factor = lax.linalg.cholesky(a if lower else adjoint(a), symmetrize_input=False)
    return factor if lower else adjoint(factor)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """The Cholesky factor and `lower`, as `cho_solve` takes them."""
    return cholesky(a, lower), lower


def lu_factor(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    """Both LU factors in one matrix, and the row swaps, as `lu_solve` takes them."""
    factors, pivots, _ = lax.linalg.lu(to_inexact_array("lu_factor", a))
    return factors, pivots


def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, ...]:
    """A permutation `p` and triangular `l` and `u` with `p @ l @ u == a`; with `permute_l`, `p @ l` and `u`."""
    factors, _, order = lax.linalg.lu(to_inexact_array("lu", a))
    k = min_dim(*factors.shape[-2:])
    lower = part(factors, -1, 0, k)
    lower, upper = where(on_diagonal(lower.shape), 1, tril(lower)), triu(part(factors, -2, 0, k))
    if permute_l:
        return permute_rows(lower, order, inverse=True), upper
    return cast(as_column(iota(order.shape, -1)) == as_row(order), dtypes.to_real(factors.dtype)), lower, upper


def qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """`(q, r)`, thin in `"economic"` mode and without `q` in `"r"` mode. `pivoting` adds the order of the columns."""
    check_option("mode", mode, "full", "r", "economic")
    results = lax.linalg.qr(to_inexact_array("qr", a), pivoting=pivoting, full_matrices=mode != "economic")
    return results[1:] if mode == "r" else results


def qr_multiply(
    a: ArrayLike,
    c: ArrayLike,
    mode: str = "right",
    pivoting: bool = False,
    conjugate: bool = False,
    overwrite_a: bool = False,
    overwrite_c: bool = False,
) -> tuple[Array, ...]:
    """`c @ q`, or `q @ c` in `"left"` mode, and `r`, for the thin QR factorisation of `a`. `q` is never formed."""
    check_option("mode", mode, "left", "right")
    a, c = promote_dtypes_inexact(a, c, name="qr_multiply")
    left, vector = mode == "left", c.ndim == 1
    if vector:
        c = as_column(c) if left else as_row(c)
    if min(a.ndim, c.ndim) < 2 or (c.shape[-2] != min(a.shape[-2:]) if left else c.shape[-1] != a.shape[-2]):
        raise ValueError(with_user_line(f"The Q of shape {a.shape} cannot multiply shape {c.shape} in mode {mode!r}."))
    a, c = same_batch(a, conj(c) if conjugate else c)
    m, k = a.shape[-2], min(a.shape[-2:])
    packed, taus, *order = (geqp3_p if pivoting else geqrf_p).bind(a)
    product = lax.linalg.ormqr(packed, taus, padded(c, -2, 0, m - k) if left else c, left=left)
    product = product if left else part(product, -1, 0, k)
    product = lax.squeeze(product, (product.ndim - (1 if left else 2),)) if vector else product
    return conj(product) if conjugate else product, triu(part(packed, -2, 0, k)), *order


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """`(u, s, vh)` with `(u * s) @ vh == a`, or the singular values `s` alone without `compute_uv`."""
    return lax.linalg.svd(to_inexact_array("svd", a), full_matrices=full_matrices, compute_uv=compute_uv)


def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    turbo: bool = True,
    eigvals: None = None,
    type: int = 1,
    check_finite: bool = True,
) -> Any:
    """The ascending eigenvalues, and the eigenvectors, of the Hermitian part of `a`."""
    if b is not None or type != 1 or eigvals is not None:
        raise NotImplementedError(
            with_user_line("eigh solves the whole standard problem only. Reduce a generalised one with cholesky(b).")
        )
    return jnp.linalg.eigvalsh(a) if eigvals_only else tuple(jnp.linalg.eigh(a))


def eigh_tridiagonal(
    d: ArrayLike,
    e: ArrayLike,
    *,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: tuple[float, float] | None = None,
    tol: float | None = None,
    key: Any = None,
) -> Any:
    """The eigenvalues and eigenvectors of a Hermitian matrix with diagonal `d` and `e` above it.

    `select="i"` keeps those whose positions lie in `select_range`, ends included. They are always found to full
    precision and without random numbers, so `tol` and `key` have no effect.
    """
    d, e = as_arrays("eigh_tridiagonal", d, e)
    if d.dtype != e.dtype or not dtypes.is_inexact(d.dtype) or d.ndim != 1 or e.shape != (max(d.size - 1, 0),):
        raise TypeError(
            with_user_line(
                f"eigh_tridiagonal needs float vectors of one dtype and lengths n and n - 1, got {d.aval} and {e.aval}."
            )
        )
    if select == "v":
        raise NotImplementedError(
            with_user_line("Selecting by value would give a result of unknown size. Use select='i'.")
        )
    check_option("select", select, "a", "i")
    ends = [0, d.size - 1] if select == "a" else [] if select_range is None else list(map(int, select_range))
    if select == "i" and not (len(ends) == 2 and 0 <= ends[0] <= ends[1] < d.size):
        raise ValueError(
            with_user_line(f"select_range must be two ascending positions below {d.size}, got {select_range}.")
        )
    first, last = ends
    # A diagonal matrix of phases takes a complex matrix to a real one.
    is_complex = d.aval.kind == "c"
    w, *vectors = eigh_tridiagonal_p.bind(real(d), lax.abs(e) if is_complex else e, vectors=not eigvals_only)
    if eigvals_only:
        return w[first : last + 1]
    v = vectors[0][:, first : last + 1]
    if is_complex:
        phases = jnp.cumprod(jnp.append(jnp.ones(1, e.dtype), where(e == 0, 1, lax.sign(conj(e)))))
        v = as_column(phases) * cast(v, d.dtype)
    return w[first : last + 1], v


def schur(a: ArrayLike, output: str = "real") -> tuple[Array, Array]:
    """`t` and a unitary `z` with `a == z @ t @ z.conj().T`. `t` is triangular if complex, and nearly so if real."""
    check_option("output", output, "real", "complex")
    a = square_matrix("schur", a)
    t, z = lax.linalg.schur(cast(a, dtypes.to_complex(a.dtype)) if output == "complex" else a)
    return t, z


def rsf2csf(T: ArrayLike, Z: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """The complex Schur form, given the real one."""
    T, Z = square_matrix("rsf2csf", T), square_matrix("rsf2csf", Z)
    if T.shape[-1] != Z.shape[-1]:
        raise ValueError(with_user_line(f"rsf2csf needs matrices of one size, got shapes {T.shape} and {Z.shape}."))
    T, Z = same_batch(*promote_dtypes_complex(T, Z))
    if T.shape[-1] < 2:
        return T, Z
    # The 2 by 2 blocks do not overlap, so one matrix holds all the rotations that make them triangular.
    main, below, above = diagonal(T), diagonal(T[..., 1:, :]), diagonal(T[..., 1:])
    upper, lower = main[..., :-1], main[..., 1:]
    blocks = jnp.stack([jnp.stack([upper, above], -1), jnp.stack([below, lower], -1)], -2)
    shift = jnp.linalg.eigvals(blocks)[..., 0] - lower
    paired = lax.abs(below) > float(dtypes.finfo(T.dtype).eps) * (lax.abs(upper) + lax.abs(lower))
    length = cast(jnp.hypot(lax.abs(shift), lax.abs(below)), T.dtype)
    cos, sin = where(paired, shift / length, 1), where(paired, below / length, 0)
    main = (padded(conj(cos) - 1, -1, 0, 1) + padded(cos - 1, -1, 1, 0)) + 1
    rotation = where(on_diagonal(T.shape), as_row(main), 0)
    rotation = where(offsets(T.shape) == 1, as_column(padded(sin, -1, 0, 1)), rotation)
    rotation = where(offsets(T.shape) == -1, as_row(padded(-sin, -1, 0, 1)), rotation)
    return triu(matmul(matmul(rotation, T), adjoint(rotation))), matmul(Z, adjoint(rotation))


def hessenberg(a: ArrayLike, *, calc_q: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """The upper Hessenberg form `h`; with `calc_q`, also a unitary `q` with `a == q @ h @ q.conj().T`."""
    a = square_matrix("hessenberg", a)
    packed, taus = lax.linalg.hessenberg(a)
    if not calc_q:
        return triu(packed, -1)
    if not a.shape[-1]:
        return a, a
    q = padded(padded(lax.linalg.householder_product(packed[..., 1:, :-1], taus), -1, 1, 0), -2, 1, 0)
    return triu(packed, -1), where(iota(a.shape[-2:], 0) == 0, eye(a.shape, a.dtype), q)


def polar(
    a: ArrayLike,
    side: str = "right",
    *,
    method: str = "qdwh",
    eps: float | None = None,
    max_iterations: int | None = None,
) -> tuple[Array, Array]:
    """An orthonormal `u` and a positive semidefinite `p` with `a == u @ p`, or `a == p @ u` if `side` is `"left"`."""
    check_option("side", side, "right", "left")
    check_option("method", method, "qdwh", "svd")
    a = to_inexact_array("polar", a)
    if a.ndim < 2:
        raise ValueError(with_user_line(f"Argument to polar must have shape [..., m, n], got {a.shape}."))

    def iterate(x: Array) -> Array:
        return lax.linalg.qdwh(x, eps=eps, max_iterations=max_iterations)[0]

    if method == "svd" or not a.size:
        left, _, right = lax.linalg.svd(a, full_matrices=False)
        u = matmul(left, right)
    else:
        factor = jnp.vectorize(iterate, signature="(m,n)->(m,n)")
        u = factor(a) if a.shape[-2] >= a.shape[-1] else transposed(factor(transposed(a)))
    return u, symmetrized(matmul(adjoint(u), a) if side == "right" else matmul(a, adjoint(u)))
