"""Complex arithmetic in terms of real and imaginary parts."""

import math
from typing import Any

from cotan.lax import _formula as F
from cotan.lax._formula import Term, fma, make_complex, where


def multiply(z: Term, w: Term, **params: Any) -> Term:
    a, b, c, d = z.real, z.imag, w.real, w.imag
    return make_complex(a * c - b * d, a * d + b * c)


def divide(z: Term, w: Term) -> Term:
    """Smith's method: dividing through by the larger part of `w` keeps the squares from overflowing."""
    a, b, c, d = z.real, z.imag, w.real, w.imag
    swap = abs(c) < abs(d)
    large, small = where(swap, d, c), where(swap, c, d)
    first, second = where(swap, b, a), where(swap, a, b)
    ratio = small / large
    scale = fma(small, ratio, large)
    real, imag = fma(second, ratio, first) / scale, fma(-first, ratio, second) / scale
    zero = large == 0
    return make_complex(where(zero, a / abs(c), real), where(zero, b / abs(c), where(swap, -imag, imag)))


def hypot(x: Term, y: Term) -> Term:
    x, y = abs(x), abs(y)
    large, small = F.maximum(x, y), F.minimum(x, y)
    ratio = small / large
    length = where(large == 0, 0, large * F.sqrt(fma(ratio, ratio, 1)))
    return where((x == math.inf) | (y == math.inf), math.inf, length)


def magnitude(z: Term) -> Term:
    return hypot(z.real, z.imag)


def sign(z: Term) -> Term:
    size = abs(z)
    size = where(size == 0, 1, size)
    return make_complex(z.real / size, z.imag / size)


def _pick(first_wins: Term, z: Term, w: Term) -> Term:
    return where((first_wins & (w == w)) | (z != z), z, w)


def _not_below(z: Term, w: Term) -> Term:
    return (z.real > w.real) | ((z.real == w.real) & (z.imag >= w.imag))


def maximum(z: Term, w: Term) -> Term:
    return _pick(_not_below(z, w), z, w)


def minimum(z: Term, w: Term) -> Term:
    return _pick(_not_below(w, z), z, w)


def sqrt(z: Term) -> Term:
    """Find the larger part without cancellation, and the other from it."""
    x, y = z.real, z.imag
    # A power of four keeps the sum below from overflowing, and subnormal numbers from losing digits.
    size = F.maximum(abs(x), abs(y))
    huge, tiny = size > 1, size < 2.0**-60
    scale = where(huge, 0.25, where(tiny, 2.0**60, x.like(1)))
    unscale = where(huge, 2, where(tiny, 2.0**-30, x.like(1)))
    large = F.sqrt(0.5 * (abs(x * scale) + hypot(x * scale, y * scale))) * unscale
    small = where(large == 0, 0, abs(y) / (2 * large))
    infinite = abs(y) == math.inf
    real, imag = where(x < 0, small, large), where(x < 0, large, small)
    return make_complex(where(infinite, math.inf, real), F.copysign(where(infinite, math.inf, imag), y))
