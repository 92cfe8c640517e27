"""Logarithms and exponentials from statistics and information theory."""

import math
from typing import Any

import numpy as np

from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax import logistic_p
from cotan.lax._elementwise import INEXACT, Elementwise, Rule
from cotan.lax._formula import Term, where
from cotan.nn import _softmax
from cotan.scipy._arguments import strong
from cotan.scipy.special._apply import call, real_args

Axes = int | tuple[int, ...] | None


def _logit(x: Term) -> Term:
    if x.kind == "c":
        return F.log(x / (1 - x))
    # The odds are 1 + (2x - 1) / (1 - x); by symmetry, work where that is at least 1.
    excess = 2 * x - 1
    nearest = where(excess < 0, x, 1 - x)
    return F.flip_sign(where(nearest < 2.0**-60, -F.log(nearest), F.log1p(abs(excess) / nearest)), excess)


def _logit_reference(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x - 0.5) < 0.25, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x)))


def _weighted(name: str, numpy_log: Rule, log: Rule, offset: int) -> Elementwise:
    """`x * log(offset + y)`, which is 0 where `x` is 0, whatever `y` is but NaN."""

    def by_argument(t: Term, out: Term, x: Term, y: Term) -> Term:
        inside = y + offset if offset else y
        return t * (x / where((x == 0) & (inside == 0), 1, inside))

    return Elementwise(
        name,
        [INEXACT, INEXACT],
        lambda x, y: np.where((x == 0) & (y == y), 0, x * numpy_log(y)),
        lambda t, out, x, y: t * log(y),
        by_argument,
        formula=lambda x, y: where((x == 0) & (y == y), 0, x * log(y)),
    )


logit_p = Elementwise("logit", [INEXACT], _logit_reference, lambda t, out, x: t / (x * (1 - x)), formula=_logit)
xlogy_p = _weighted("xlogy", np.log, F.log, 0)
xlog1py_p = _weighted("xlog1py", np.log1p, F.log1p, 1)


def expit(x: ArrayLike) -> Array:
    """The logistic sigmoid, `1 / (1 + exp(-x))`."""
    return call("expit", logistic_p, x)


def logit(x: ArrayLike) -> Array:
    """The logarithm of the odds, `log(x / (1 - x))`."""
    return call("logit", logit_p, x)


def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log(y)`, taken as 0 where `x` is 0."""
    return call("xlogy", xlogy_p, x, y)


def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log1p(y)`, taken as 0 where `x` is 0."""
    return call("xlog1py", xlog1py_p, x, y)


def entr(x: ArrayLike) -> Array:
    """`-x * log(x)`, which is 0 at 0 and `-inf` for negative `x`."""
    p = Term(real_args("entr", x)[0])
    return where(p < 0, -math.inf, -F.apply("xlogy", p, p)).value


def _divergence(p: Term, q: Term, at_zero: Any, rest: Any) -> Array:
    """`p log(p / q) + rest` for positive arguments, `at_zero` where only `p` may be 0, and infinity elsewhere."""
    positive = (p > 0) & (q > 0)
    safe_p, safe_q = where(positive, p, 1), where(positive, q, 1)
    close = (safe_p < 2 * safe_q) & (safe_q < 2 * safe_p)
    near = F.log1p(where(close, safe_p - safe_q, 0) / safe_q)
    inside = safe_p * where(close, near, F.log(safe_p) - F.log(safe_q))
    outside = where((p == 0) & (q >= 0), at_zero, where((p != p) | (q != q), math.nan, p.like(math.inf)))
    return where(positive, inside if rest is None else inside + rest, outside).value


def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """`p * log(p / q)`, which is 0 where `p` is 0 and `q` is not negative, and infinite outside that domain."""
    first, second = map(Term, real_args("rel_entr", p, q))
    return strong(_divergence(first, second, 0, None))


def kl_div(p: ArrayLike, q: ArrayLike) -> Array:
    """`rel_entr(p, q) - p + q`."""
    first, second = map(Term, real_args("kl_div", p, q))
    return strong(_divergence(first, second, second, second - first))


def _boxcox(logarithm: Term, power: Term) -> Array:
    product = power * where(power == 0, where(F.is_finite(logarithm), logarithm, 0), logarithm)
    # Near zero, a series keeps the derivatives of expm1(t) / t right.
    small = abs(product) < 0.1
    series = F.polynomial(where(small, product, 0), [1 / math.factorial(k + 1) for k in range(11)])
    return where(small, logarithm * series, F.expm1(product) / where(small, 1, power)).value


def boxcox(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """The Box-Cox transform, `(x ** lmbda - 1) / lmbda`, which is `log(x)` where `lmbda` is 0."""
    base, power = map(Term, real_args("boxcox", x, lmbda))
    return _boxcox(F.log(base), power)


def boxcox1p(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """`boxcox(1 + x, lmbda)`, accurate for small `x`."""
    base, power = map(Term, real_args("boxcox1p", x, lmbda))
    return _boxcox(F.log1p(base), power)


def softmax(x: ArrayLike, /, *, axis: Axes = None) -> Array:
    """Exponentials that sum to 1 over `axis`, or over the whole array."""
    return _softmax.softmax(x, axis=axis)


def log_softmax(x: ArrayLike, /, *, axis: Axes = None) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax.log_softmax(x, axis=axis)
