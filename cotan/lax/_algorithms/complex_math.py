"""Complex arithmetic and elementary functions in terms of real and imaginary parts."""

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


def rsqrt(z: Term) -> Term:
    root = F.sqrt(z)
    size = abs(root)
    direction = where(size == math.inf, root.like(0), make_complex(root.real / size, root.imag / size))
    return make_complex(where(size == 0, math.inf, direction.real / size), -direction.imag / size)


def _times(factor: Term, large: Term) -> Term:
    """A product in which an exact zero wins over an infinity."""
    return where(factor == 0, factor, factor * large)


def _exp_times(x: Term, real: Term, imag: Term) -> Term:
    """`exp(x) (real + i imag)`, which may be finite although `exp(x)` is not."""
    large = x > 64
    first = F.exp(where(large, 0.5 * x, x))
    second = where(large, first, 1)
    vanishes = x == -math.inf
    return make_complex(
        *[where(vanishes, 0, _times(part, first) * where(part == 0, 1, second)) for part in (real, imag)]
    )


def exp(z: Term) -> Term:
    return _exp_times(z.real, F.cos(z.imag), F.sin(z.imag))


def exp2(z: Term) -> Term:
    size, angle = F.apply("exp2", z.real), z.imag * math.log(2)
    return make_complex(size * F.cos(angle), _times(F.sin(angle), size))


def expm1(z: Term) -> Term:
    x, y = z.real, z.imag
    half, whole = F.sin(0.5 * y), exp(z)
    return make_complex(where(x > 1, whole.real - 1, fma(F.expm1(x), F.cos(y), -2 * half * half)), whole.imag)


def logistic(z: Term) -> Term:
    negative = z.real < 0
    small = F.exp(where(negative, z, -z))
    return where(negative, small, 1) / (small + 1)


def _log_hypot(x: Term, y: Term, excess: Term) -> Term:
    """`log(hypot(x, y))`. Near the unit circle it uses `excess = x^2 + y^2 - 1`."""
    large, small = F.maximum(abs(x), abs(y)), F.minimum(abs(x), abs(y))
    near = abs(excess) < 0.5
    ratio = where(large == small, 1, small / large)
    result = fma(F.log1p(where(near, excess, ratio * ratio)), 0.5, where(near, 0, F.log(large)))
    return where((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, result)


def log(z: Term) -> Term:
    x, y = z.real, z.imag
    large, small = F.maximum(abs(x), abs(y)), F.minimum(abs(x), abs(y))
    square = large * large
    excess = fma(small, small, square - 1) + fma(large, large, -square)
    return make_complex(_log_hypot(x, y, excess), F.atan2(y, x))


def log1p(z: Term) -> Term:
    x, y = z.real, z.imag
    return make_complex(_log_hypot(x + 1, y, fma(x, x, fma(y, y, 2 * x))), F.atan2(y, x + 1))


def power(z: Term, w: Term) -> Term:
    w = w.astype(z.dtype)
    logarithm = F.log(z)
    scaled = make_complex(logarithm.real * w.real, _times(logarithm.imag, w.real))
    result = F.exp(where(w.imag == 0, scaled, logarithm * w))
    at_zero = where(w.real > 0, 0, z.like(complex(math.nan, math.nan)))
    return where(w == 0, 1, where(z == 0, at_zero, result))


def _turn(z: Term) -> Term:
    """`i z`."""
    return make_complex(-z.imag, z.real)


def _turn_back(z: Term) -> Term:
    """`-i z`."""
    return make_complex(z.imag, -z.real)


def _hyperbolic(x: Term, with_sinh: Term, with_cosh: Term) -> tuple[Term, Term]:
    """`with_sinh * sinh(x)` and `with_cosh * cosh(x)`, which may be finite although the functions are not."""
    large = abs(x) > 64
    x = where(large, 0.5 * x, x)
    sinh, cosh = F.sinh(x), F.cosh(x)
    rest = where(large, 2 * cosh, 1)
    first = where(with_sinh == 0, F.flip_sign(with_sinh, x), with_sinh * sinh * rest)
    return where(x == 0, F.flip_sign(x, with_sinh), first), where(with_cosh == 0, with_cosh, with_cosh * cosh * rest)


def sinh(z: Term) -> Term:
    return make_complex(*_hyperbolic(z.real, F.cos(z.imag), F.sin(z.imag)))


def cosh(z: Term) -> Term:
    imag, real = _hyperbolic(z.real, F.sin(z.imag), F.cos(z.imag))
    return make_complex(real, imag)


def tanh(z: Term) -> Term:
    """`(sinh(x) cosh(x) + i sin(y) cos(y)) / (sinh(x)^2 + cos(y)^2)`, whose denominator cannot cancel."""
    x, y = z.real, z.imag
    sinh, sine, cosine = F.sinh(x), F.sin(y), F.cos(y)
    scale = fma(sinh, sinh, cosine * cosine)
    large = abs(x) > 20
    real = where(large, F.sign(x), sinh * F.sqrt(fma(sinh, sinh, 1)) / scale)
    return make_complex(real, sine * cosine * where(large, 4 * F.exp(-2 * abs(x)), 1 / scale))


def sin(z: Term) -> Term:
    return _turn_back(sinh(_turn(z)))


def cos(z: Term) -> Term:
    return cosh(_turn(z))


def tan(z: Term) -> Term:
    return _turn_back(tanh(_turn(z)))


def _arc_parts(z: Term) -> tuple[Term, Term]:
    """From the roots of `1 - z` and `1 + z`, as in Kahan's "Branch Cuts for Complex Elementary Functions" (1987).

    With `w = asin(z)`, returns `cos(Re w) cosh(Im w)` and `Im w`.
    """
    x, y = z.real, z.imag
    below, above = F.sqrt(make_complex(1 - x, -y)), F.sqrt(make_complex(1 + x, y))
    a, b, c, d = below.real, below.imag, above.real, above.imag
    # Far out, the products may overflow, and the asymptotic forms are exact.
    far = (abs(x) > 2.0**40) | (abs(y) > 2.0**40)
    height = where(far, _log_hypot(x, y, x.like(1)) + math.log(2), F.asinh(abs(fma(a, d, -(b * c)))))
    return where(far, abs(y), fma(a, c, -(b * d))), F.copysign(height, y)


def asin(z: Term) -> Term:
    run, height = _arc_parts(z)
    return make_complex(F.atan2(z.real, run), height)


def acos(z: Term) -> Term:
    rise, height = _arc_parts(z)
    return make_complex(F.atan2(rise, z.real), -height)


def asinh(z: Term) -> Term:
    return _turn_back(asin(_turn(z)))


def acosh(z: Term) -> Term:
    angle = acos(z)
    return make_complex(abs(angle.imag), F.copysign(angle.real, z.imag))


def atanh(z: Term) -> Term:
    x, y = abs(z.real), z.imag
    distance = hypot(1 - x, y)
    # Within a hair of the pole, the square of the distance underflows.
    real = where(
        distance < 2.0**-55, 0.5 * (math.log(2) - F.log(distance)), 0.25 * F.log1p(4 * (x / distance) / distance)
    )
    far = distance > 2.0**55
    imag = where(far, F.copysign(y.like(math.pi / 2), y), 0.5 * F.atan2(2 * y, fma(-y, y, (1 - x) * (1 + x))))
    return make_complex(F.flip_sign(where(distance == math.inf, 0, real), z.real), imag)


def atan(z: Term) -> Term:
    return _turn_back(atanh(_turn(z)))


def atan2(y: Term, x: Term) -> Term:
    return _turn_back(F.log((x + _turn(y)) / F.sqrt(x * x + y * y)))
