"""Matrices with a name. Those that depend only on a size are computed exactly, and rounded once."""

import math
import operator

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.lax._algorithms.fourier import roots_of_unity
from cotan.lax._shapes import common_shape
from cotan.lax.linalg._matrix import as_column, as_row, conj, eye, join, offsets, padded, stretch, where
from cotan.numpy._promotion import as_array, promote_dtypes, to_inexact_array
from cotan.scipy._arguments import check_option


def _vectors(name: str, *args: ArrayLike, least: int = 0) -> list[Array]:
    """Vectors of one dtype with their leading axes broadcast together. The first has at least `least` entries."""
    vectors = [jnp.atleast_1d(x) for x in promote_dtypes(*args, name=name)]
    if vectors[0].shape[-1] < least:
        raise ValueError(
            with_user_line(f"{name} needs a last axis of length {least} or more, got shape {vectors[0].shape}.")
        )
    batch = common_shape(*[x.shape[:-1] for x in vectors])
    return [stretch(x, batch + x.shape[-1:]) for x in vectors]


def _windows(values: Array, rows: int, columns: int) -> Array:
    """The matrix whose entry (i, j) is `values[i + j]`."""
    if not rows * columns:
        return jnp.zeros((*values.shape[:-1], rows, columns), values.dtype)
    return values[..., jnp.arange(rows)[:, None] + jnp.arange(columns)[None, :]]


def block_diag(*arrs: ArrayLike) -> Array:
    """A matrix with the given ones along its diagonal. A vector counts as a row."""
    blocks = [jnp.atleast_2d(x) for x in promote_dtypes(*arrs, name="block_diag")] or [jnp.zeros((1, 0))]
    if any(x.ndim > 2 for x in blocks):
        raise ValueError(with_user_line(f"block_diag takes at most two axes, got shapes {[x.shape for x in blocks]}."))
    ends = np.cumsum([x.shape[1] for x in blocks]).tolist()
    return join([padded(x, 1, end - x.shape[1], ends[-1] - end) for x, end in zip(blocks, ends)], 0)


def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """A matrix that is constant along diagonals, with first column `c` and first row `r` (by default `conj(c)`)."""
    c, r = _vectors("toeplitz", c, conj(as_array("toeplitz", c)) if r is None else r)
    return _windows(join([r[..., :0:-1], c], -1), c.shape[-1], r.shape[-1])[..., ::-1]


def hankel(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """A matrix that is constant along anti-diagonals, with first column `c` and last row `r` (by default zeros)."""
    c = as_array("hankel", c)
    r = jnp.zeros_like(c) if r is None else as_array("hankel", r)
    if not c.ndim or not r.ndim:
        raise ValueError(with_user_line(f"hankel needs vectors, got shapes {c.shape} and {r.shape}."))
    c, r = _vectors("hankel", c, r)
    return _windows(join([c, r[..., 1:]], -1), c.shape[-1], r.shape[-1])


def circulant(c: ArrayLike) -> Array:
    """A matrix whose columns are `c` rotated by 0, 1, 2 and so on."""
    (c,) = _vectors("circulant", c)
    return toeplitz(c, join([c[..., :1], c[..., :0:-1]], -1))


def convolution_matrix(a: ArrayLike, n: int, mode: str = "full") -> Array:
    """The matrix that takes a vector `v` of length `n` to `convolve(a, v, mode)`."""
    check_option("mode", mode, "full", "same", "valid")
    if operator.index(n) < 1 or not as_array("convolution_matrix", a).ndim:
        raise ValueError(with_user_line(f"convolution_matrix needs a vector and a positive n, got n={n}."))
    (a,) = _vectors("convolution_matrix", a, least=1)
    m = a.shape[-1]
    rows = {"full": m + n - 1, "same": max(m, n), "valid": abs(m - n) + 1}[mode]
    skipped = (m + n - 1 - rows) // 2
    return _windows(padded(a, -1, n - 1, n - 1)[..., skipped:], rows, n)[..., ::-1]


def companion(a: ArrayLike) -> Array:
    """A matrix whose eigenvalues are the roots of the polynomial with coefficients `a`, highest power first."""
    (a,) = _vectors("companion", to_inexact_array("companion", a), least=2)
    n = a.shape[-1] - 1
    return join([as_row(-a[..., 1:] / a[..., :1]), eye((*a.shape[:-1], n - 1, n), a.dtype)], -2)


def fiedler_companion(a: ArrayLike) -> Array:
    """A pentadiagonal matrix with the eigenvalues of `companion(a)`."""
    (a,) = _vectors("fiedler_companion", to_inexact_array("fiedler_companion", a), least=1)
    n = a.shape[-1] - 1
    # Each entry is a position in (-1, a[1], ..., a[n], 0) / -a[0], where the first stands for 1.
    row, column = np.ogrid[:n, :n]
    even_row = row % 2 == 0
    sources = np.where(even_row & (abs(column - row) == 1), np.maximum(row, column) + 1, n + 1)
    sources = np.where(np.where(even_row, column == row + 2, column == np.maximum(row - 2, 0)), 0, sources)
    sources[:1, :1] = 1
    return padded(join([jnp.ones_like(a[..., :1]), -a[..., 1:] / a[..., :1]], -1), -1, 0, 1)[..., sources]


def leslie(f: ArrayLike, s: ArrayLike) -> Array:
    """A population model, with fecundities `f` as its first row and survival rates `s` below the diagonal."""
    f, s = _vectors("leslie", f, s, least=2)
    n = f.shape[-1]
    if s.shape[-1] != n - 1:
        raise ValueError(
            with_user_line(f"leslie needs one fewer entry in s than in f, got shapes {f.shape} and {s.shape}.")
        )
    return join([as_row(f), where(offsets((n - 1, n)) == 0, as_column(s), 0)], -2)


def fiedler(a: ArrayLike) -> Array:
    """The matrix of distances `abs(a[i] - a[j])`."""
    (a,) = _vectors("fiedler", a)
    column, row = as_column(a), as_row(a)
    return lax.max(column, row) - lax.min(column, row) if a.aval.kind == "u" else jnp.abs(column - row)


def hadamard(n: int, dtype: DTypeLike = int) -> Array:
    """Sylvester's matrix of ones and minus ones with orthogonal rows. `n` is a power of two."""
    if n < 1 or n & (n - 1):
        raise ValueError(with_user_line(f"hadamard needs a power of two, got {n}."))
    k = jnp.arange(n, dtype=np.int32)
    return (1 - 2 * (lax.population_count(k[:, None] & k[None, :]) & 1)).astype(dtypes.canonicalize_dtype(dtype))


def hilbert(n: int) -> Array:
    """The matrix with entries `1 / (i + j + 1)`."""
    k = jnp.arange(n, dtype=dtypes.default_float())
    return 1 / (k[:, None] + k[None, :] + 1)


def helmert(n: int, full: bool = False) -> Array:
    """Orthonormal contrasts: each row compares one entry with all before it. `full` puts a constant row on top."""
    if operator.index(n) < 1:
        raise ValueError(with_user_line(f"helmert needs a positive size, got {n}."))
    row, column = np.ogrid[1:n, :n]
    contrasts = ((column < row) - row * (column == row)) / np.sqrt(row * (row + 1))
    return jnp.asarray(np.vstack([np.full((int(full), n), n**-0.5), contrasts]))


def dft(n: int, scale: str | None = None, *, dtype: DTypeLike = None) -> Array:
    """The matrix of the Fourier transform, divided by `n` or its root if `scale` is `"n"` or `"sqrtn"`."""
    check_option("scale", scale, None, "sqrtn", "n")
    dtype = dtypes.default_complex() if dtype is None else dtypes.canonicalize_dtype(dtype)
    if dtypes.kind(dtype) != "c":
        raise ValueError(with_user_line(f"dft needs a complex dtype, got {dtype}."))
    size = max(operator.index(n), 1)
    divisor = {None: 1, "sqrtn": math.sqrt(size), "n": size}[scale]
    return jnp.asarray(roots_of_unity(np.outer(np.arange(n), np.arange(n)), size) / divisor, dtype)


def _rounded(table: np.ndarray) -> Array:
    """Python's integers as floats, which are infinite where they are too large."""
    limit = int(dtypes.finfo(dtypes.default_float()).max)
    floats = np.where(table > limit, math.inf, np.where(table < -limit, -math.inf, table))
    return jnp.asarray(floats.astype(np.float64))


def _binomials(n: int) -> np.ndarray:
    table = np.zeros((n, n), object)
    table[:, :1] = 1
    for row in range(1, n):
        table[row, 1:] = table[row - 1, 1:] + table[row - 1, :-1]
    return table


def _alternating(table: np.ndarray) -> np.ndarray:
    return np.where(np.indices(table.shape).sum(0) % 2, -table, table)


def pascal(n: int, kind: str | None = None) -> Array:
    """Binomial coefficients, as a `"symmetric"` (the default), `"lower"` or `"upper"` triangular matrix."""
    check_option("kind", kind, None, "symmetric", "lower", "upper")
    if kind in ("lower", "upper"):
        return _rounded(_binomials(n) if kind == "lower" else _binomials(n).T)
    table = np.ones((n, n), object)
    for row in range(1, n):
        table[row] = table[row - 1].cumsum()
    return _rounded(table)


def invpascal(n: int, kind: str | None = None) -> Array:
    """The inverse of `pascal(n, kind)`."""
    check_option("kind", kind, None, "symmetric", "lower", "upper")
    lower = _binomials(n)
    return _rounded(_alternating(lower if kind == "lower" else lower.T if kind == "upper" else lower.T.dot(lower)))


def invhilbert(n: int) -> Array:
    """The inverse of `hilbert(n)`, whose entries are integers."""
    factors = np.array([(n + k) * math.comb(n + k - 1, k) * math.comb(n - 1, k) for k in range(n)], object)
    return _rounded(_alternating(np.outer(factors, factors) // (np.indices((n, n)).sum(0) + 1).astype(object)))
