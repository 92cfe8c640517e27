"""The factorisations that XLA lacks, written on primitives in steps that each work on a whole matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.staging import trace_closed
from cotan.interpreters import batching
from cotan.lax.linalg import _matrix as M
from cotan.lax.linalg._base import nan_unless
from cotan.lax.linalg._matrix import part, where
from cotan.lax.linalg._tridiagonal import without_tiny_pivots

_PANEL = 128  # columns that are eliminated one by one before a product updates the rest
_SWEEPS = 60


def for_each(function: Callable[..., Sequence[Any]], rank: int, *args: Any) -> list[Any]:
    """Apply a function of one problem to operands that have `rank` batch axes."""
    if not rank:
        return list(function(*args))
    batch, count = args[0].shape[:rank], math.prod(args[0].shape[:rank])
    flat = [lax.reshape(x, (count, *x.shape[rank:])) for x in args]
    one = trace_closed(function, [x.aval.update(shape=x.shape[1:]) for x in flat])
    outputs, dims = batching.batch_flat(one, batching.AxisData(None, count), flat, [0] * len(flat))
    stacked = [batching.bdim_at_front(x, dim, count) for x, dim in zip(outputs, dims)]
    return [lax.reshape(x, batch + x.shape[1:]) for x in stacked]


def _normalised(a: Any) -> tuple[Any, Any, Any]:
    """A matrix scaled so that squares neither overflow nor vanish, the scale, and whether the matrix is finite."""
    largest = lax.reduce_max(lax.abs(a), (0, 1))
    finite = lax.is_finite(largest)
    scale = where(finite & (largest > 0), largest, 1)
    return where(finite, a / M.cast(scale, a.dtype), 0), scale, finite


def _size(x: Any) -> Any:
    """The size by which LAPACK chooses a pivot."""
    return lax.abs(lax.real(x)) + lax.abs(lax.imag(x)) if M.is_complex(x) else lax.abs(x)


def _swapped(x: Any, first: Any, second: Any) -> Any:
    rows = M.iota(x.shape, 0)
    a, b = (lax.dynamic_index_in_dim(x, row) for row in (first, second))
    return where(rows == first, b, where(rows == second, a, x))


def _panel_lu(a: Any) -> tuple[Any, Any, Any]:
    """The factors of a tall matrix, its pivots, and the order of its rows."""
    rows, columns = M.iota((a.shape[0], 1), 0), M.iota((1, a.shape[1]), 1)

    def eliminate(carry: tuple[Any, Any], k: Any) -> tuple[Any, Any]:
        sizes = where(rows >= k, _size(lax.dynamic_index_in_dim(carry[0], k, 1)), -1)
        chosen = lax.argmax(lax.squeeze(sizes, (1,)), 0, np.int32)
        a, order = (_swapped(x, k, chosen) for x in carry)
        top = lax.dynamic_index_in_dim(a, k)
        pivot = lax.dynamic_index_in_dim(top, k, 1)
        factors = lax.dynamic_index_in_dim(a, k, 1) / where(pivot == 0, 1, pivot)
        return (where((rows > k) & (columns >= k), where(columns == k, factors, a - factors * top), a), order), chosen

    (a, order), pivots = lax.scan(eliminate, (a, M.iota(a.shape[:1], 0)), M.iota(a.shape[1:], 0))
    return a, pivots, order


def lu(a: Any) -> list[Any]:
    """Elimination with partial pivoting, a panel at a time."""
    (m, n), pivots = a.shape, []
    order = M.iota((m,), 0)
    for start in range(0, min(m, n), _PANEL):
        width = min(_PANEL, min(m, n) - start)
        panel, chosen, moved = _panel_lu(a[start:, start : start + width])
        rest = a[start:][moved]
        right = rest[:, start + width :]
        top = lax.linalg.triangular_solve(panel[:width], right[:width], left_side=True, lower=True, unit_diagonal=True)
        right = M.join([top, right[width:] - M.matmul(panel[width:], top)], 0)
        a = M.join([a[:start], M.join([rest[:, :start], panel, right], 1)], 0)
        order = M.join([order[:start], order[start:][moved]], 0)
        pivots.append(chosen + start)
    return [a, M.join(pivots, 0), order]


def _inner(x: Any, y: Any) -> Any:
    return lax.reduce_sum(x * M.conj(y), (1,))


def _norms(x: Any) -> Any:
    return lax.sqrt(M.real(_inner(x, x)))


def _jacobi(rows: Any, form: Callable[[Any, Any], tuple[Any, Any, Any, Any]]) -> Any:
    """Rotate pairs of rows until a Hermitian form is zero on every pair.

    `form(upper, lower)` gives its value on each upper row, each lower row and each pair, and what is negligible there.
    """
    count, half = rows.shape[0], -(-rows.shape[0] // 2)

    def rotate(carry: tuple[Any, Any, Any], _: None) -> tuple[Any, None]:
        upper, lower, moved = carry
        alpha, beta, gamma, negligible = form(upper, lower)
        size = lax.abs(gamma)
        needed = size > negligible
        gap = (beta - alpha) / 2
        tangent = where(needed, where(gap < 0, -size, size) / (lax.abs(gap) + _hypotenuse(gap, size)), 0)
        cosine = lax.rsqrt(1 + tangent * tangent)
        sine = M.as_column(M.cast(cosine * tangent, rows.dtype) * where(needed, lax.sign(gamma), 0))
        cosine = M.as_column(M.cast(cosine, rows.dtype))
        upper, lower = cosine * upper - sine * lower, M.conj(sine) * upper + cosine * lower
        # All rows but the first move on round a circle, as in a tournament, and are back after a sweep.
        if half > 1:
            upper, lower = M.join([upper[:1], lower[:1], upper[1:-1]], 0), M.join([lower[1:], upper[-1:]], 0)
        return (upper, lower, moved | lax.reduce_or(needed, (0,))), None

    def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
        return *lax.scan(rotate, (*state[:2], np.False_), length=2 * half - 1)[0], state[3] + 1

    even = M.padded(rows, 0, 0, count % 2)
    start = even[:half], even[half:], np.True_, np.int32(0)
    return M.join(lax.while_loop(lambda state: state[2] & (state[3] < _SWEEPS), sweep, start)[:2], 0)[:count]


def _hypotenuse(x: Any, y: Any) -> Any:
    return lax.abs(lax.complex(x, y))


def eigh(a: Any) -> list[Any]:
    """Each row holds `a @ v` and then `v`. XLA has a method of its own, but that stops at half the digits."""
    (n, _), eps = a.shape, float(dtypes.finfo(a.dtype).eps)

    def form(upper: Any, lower: Any) -> tuple[Any, Any, Any, Any]:
        (ax, x), (ay, y) = ((rows[:, :n], rows[:, n:]) for rows in (upper, lower))
        between = (_inner(ax, y) + _inner(x, ay)) / 2
        return M.real(_inner(ax, x)), M.real(_inner(ay, y)), between, (_norms(ax) + _norms(ay) + eps) * eps

    unit, scale, finite = _normalised(a)
    rows = _jacobi(M.join([M.transposed(unit), M.eye(a.shape, a.dtype)], 1), form)
    rows /= M.cast(M.as_column(_norms(rows[:, n:])), a.dtype)
    values, order = lax.sort_key_val(M.real(_inner(rows[:, :n], rows[:, n:])), M.iota((n,), 0))
    return nan_unless(finite, [M.transposed(rows[order][:, n:]), values * scale])


def svd(a: Any, full_matrices: bool, vectors: bool) -> list[Any]:
    m, n = a.shape
    if m < n:
        s, *factors = svd(M.adjoint(a), full_matrices, vectors)
        return [s, *map(M.adjoint, factors[::-1])]
    info = dtypes.finfo(a.dtype)

    def form(upper: Any, lower: Any) -> tuple[Any, Any, Any, Any]:
        x, y = _norms(upper[:, :n]), _norms(lower[:, :n])
        negligible = x * y * (float(info.eps) * math.sqrt(n))
        vanishing = lax.min(x, y) < math.sqrt(info.tiny / info.eps)
        return x * x, y * y, _inner(upper[:, :n], lower[:, :n]), where(vanishing, math.inf, negligible)

    unit, scale, finite = _normalised(a)
    q, r = lax.linalg.qr(unit, full_matrices=full_matrices)
    # The rotations that make the columns of R orthogonal are done to an identity matrix too, which makes it V.
    rows = _jacobi(M.join([M.transposed(r[:n]), M.eye((n, n * vectors), a.dtype)], 1), form)
    negated, order = lax.sort_key_val(-_norms(rows[:, :n]), M.iota((n,), 0))
    if not vectors:
        return nan_unless(finite, [-negated * scale])
    # Dividing the columns by their lengths would give U as well, but not where the matrix is singular.
    u, lengths = lax.linalg.qr(M.transposed(rows[order][:, :n]))
    u *= M.as_row(where(M.diagonal(lengths) == 0, 1, lax.sign(M.diagonal(lengths))))
    u = M.join([M.matmul(q[:, :n], u), q[:, n:]], 1)
    return nan_unless(finite, [-negated * scale, u, M.conj(rows[order][:, n:])])


def tridiagonal_solve(below: Any, diagonal: Any, above: Any, b: Any, perturb: bool) -> list[Any]:
    """Elimination with partial pivoting. A row is its three entries from the current column on, and then its `b`."""
    bands = [below, diagonal, M.padded(part(above, 0, 0, above.size - 1), 0, 0, 1)]
    rows = M.join([*map(M.as_column, bands), b], 1)

    def advanced(row: Any) -> Any:
        return M.join([M.padded(row[1:3], 0, 0, 1), row[3:]], 0)

    def eliminate(row: Any, following: Any) -> tuple[Any, Any]:
        swap = _size(following[0]) > _size(row[0])
        pivot, other = where(swap, following, row), where(swap, row, following)
        return advanced(other - pivot * (other[0] / where(pivot[0] == 0, 1, pivot[0]))), pivot

    def substitute(solved: tuple[Any, Any], given: tuple[Any, Any]) -> tuple[Any, Any]:
        pivot, row = given
        x = (row[3:] - row[1] * solved[0] - row[2] * solved[1]) / pivot
        return (x, solved[0]), x

    upper = lax.scan(eliminate, advanced(rows[0]), M.padded(rows, 0, -1, 1))[1]
    pivots = without_tiny_pivots(upper[:, 0], upper[:, 1], upper[:, 2]) if perturb else upper[:, 0]
    x = lax.scan(substitute, (lax.full_like(b[0], 0),) * 2, (pivots, upper), reverse=True)[1]
    return nan_unless(lax.reduce_and(pivots != 0, (0,)), [x])
