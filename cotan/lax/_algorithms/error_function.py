"""The error function, its complement and its inverse for float32 and float64, without branches."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan.lax import _formula as F
from cotan.lax._algorithms import coefficients as C
from cotan.lax._algorithms import exponential
from cotan.lax._formula import Term, at_most, fma, polynomial, rational, where

ERFC_LIMIT = (10.1, 27.3)  # where erfc has underflowed
# The smallest 1 - |x| for which the middle approximation of erf_inv is used.
_MIDDLE_LIMIT = 1e-3


def gaussian(x: Term, factor: Term, rate: float = 1.0) -> Term:
    """`factor * exp(-rate * x^2)` for a finite square and a `rate` that is a power of two.

    The square's rounding error would be magnified, so it is carried along.
    """
    scaled = x * -rate
    head = scaled * x
    return exponential.exp_nonpositive(head, fma(scaled, x, -head), factor)


def _erfc_positive(x: Term) -> Term:
    x = at_most(x, ERFC_LIMIT[x.double])
    return gaussian(x, rational(x, C.ERFCX[x.double]))


def erfc(x: Term) -> Term:
    tail = _erfc_positive(abs(x))
    return where(x < 0, 2 - tail, tail)


def erf(x: Term) -> Term:
    if not x.double:
        return exponential.saturating(x, 3.92, C.ERF_SINGLE)
    z = x * x
    return where(z < 1, x * polynomial(z, C.ERF_DOUBLE), F.flip_sign(1 - _erfc_positive(abs(x)), x))


def _inverse_edges(gap: Term, ordinary: Term) -> Term:
    return where(gap > 0, ordinary, where(gap == 0, math.inf, gap.like(math.nan)))


def erf_inv_with_gap(x: Term, gap: Term) -> Term:
    """`erf_inv(x)`, given also `gap = 1 - |x|`, which may be far smaller than `x` can tell."""
    middle = gap > _MIDDLE_LIMIT
    w = -F.log(where(middle, gap * (2 - gap), gap))
    size = where(middle, abs(x) * rational(w, C.ERF_INV[x.double]), rational(F.sqrt(w) - 2.5, C.ERF_INV_TAIL[x.double]))
    return F.flip_sign(_inverse_edges(gap, size), x)


def erf_inv(x: Term) -> Term:
    if x.double:
        return erf_inv_with_gap(x, 1 - abs(x))
    gap = fma(-x, x, 1)
    # The signs of the odd coefficients absorb that of w = -log(gap).
    mirrored = [[c * (-1) ** k for k, c in enumerate(side)] for side in C.ERF_INV[False]]
    return x * _inverse_edges(gap, rational(exponential.log_normal(gap), mirrored))


def _numpy_rational(x: np.ndarray, coefficients: Sequence[Sequence[Any]]) -> np.ndarray:
    top, bottom = (functools.reduce(lambda total, c: total * x + c, reversed(side)) for side in coefficients)
    return top / bottom


def erf_inv_reference(x: np.ndarray) -> np.ndarray:
    """`erf_inv` in NumPy. Normal samples need it, and importing SciPy would double a short program's time."""
    double = x.dtype == np.float64
    x = x.astype(np.float64)
    gap = 1 - np.abs(x)
    result = x * _numpy_rational(-np.log(gap * (2 - gap)), C.ERF_INV[double])
    if np.count_nonzero(outer := gap < (_MIDDLE_LIMIT if double else 1e-7)):
        tail = _numpy_rational(np.sqrt(-np.log(gap)) - 2.5, C.ERF_INV_TAIL[double])
        result = np.where(outer, np.copysign(np.where(gap == 0, np.inf, tail), x), result)
    return result


def erfcx_positive(x: Term) -> Term:
    """`exp(x^2) erfc(x)` for `x >= 0`."""
    inverse = 1 / x
    series = [math.prod(range(1, 2 * k, 2)) * (-0.5) ** k / math.sqrt(math.pi) for k in range(8 if x.double else 5)]
    far = inverse * polynomial(inverse * inverse, series)
    return where(x > ERFC_LIMIT[x.double], far, rational(x, C.ERFCX[x.double]))
