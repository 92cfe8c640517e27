"""Fit the approximations that the elementary and special functions use, and write their coefficients to `TARGET`.

Run `python tools/fit_coefficients.py` to fit them all (a few minutes), or name the ones to fit again.
"""

import pathlib
import re
import sys
import textwrap
from typing import Any

import mpmath as mp
import numpy as np
from mpmath import sqrt
from remez import Problem

TARGET = pathlib.Path(__file__).parent.parent / "cotan" / "lax" / "_algorithms" / "coefficients.py"
HEADER = '''"""Minimax approximations, written by `tools/fit_coefficients.py`. Do not edit.

Coefficients start from the constant term. A rational function is a numerator and a denominator. Where a name has an
entry for each precision, `NAME[False]` is for float32 and `NAME[True]` for float64.
"""

# fmt: off
'''
HALF_LN2 = 0.3467  # with room for an argument reduction that rounds the other way
LOG_RATIO = (3 - 2 * sqrt(2)) ** 2 * 1.001  # the largest ((m - 1) / (m + 1))^2 of a reduced mantissa


def odd_rest(function: Any, high: Any) -> Problem:
    """The g for which `function(x) = x + x^3 g(x^2)`."""
    return Problem(lambda z: (function(sqrt(z)) / sqrt(z) - 1) / z, 0, high**2, lambda z: z**1.5 / function(sqrt(z)))


def odd(function: Any, high: Any, **options: Any) -> Problem:
    """The g for which `function(x) = x g(x^2)`."""
    return Problem(lambda z: function(sqrt(z)) / sqrt(z), 0, high**2, **options)


def exponential(rate: Any, high: Any) -> Problem:
    return Problem(lambda r: mp.expm1(rate * r) / r, -high, high, lambda r: r / mp.exp(rate * r))


def log_rest() -> Problem:
    return Problem(lambda f: (mp.log1p(f) - f) / f**2, sqrt(0.5) - 1, sqrt(2) - 1, lambda f: f * f / mp.log1p(f))


def atanh_rest(terms: int) -> Problem:
    """What is left of `2 atanh(s) / s`, as a function of `z = s^2`, after its first terms, over `z^terms`."""

    def rest(z: Any) -> Any:
        return 2 * mp.fsum(z**k / (2 * (k + terms) + 1) for k in range(40))

    return Problem(rest, 0, LOG_RATIO, lambda z: z**terms / 2)


def cos_rest() -> Problem:
    return Problem(lambda z: (mp.cos(sqrt(z)) - 1) / z, 0, 0.8**2, lambda z: z / mp.cos(sqrt(z)))


def erfcx(x: Any) -> Any:
    return mp.erfc(x) * mp.exp(x * x)


def erf_inv_middle(w: Any) -> Any:
    x = sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def erf_inv_tail(start: Any, stop: Any) -> Problem:
    def inverse(t: Any) -> Any:
        return mp.findroot(lambda x: mp.log(mp.erfc(x)) + (t + start) ** 2, t + start)

    return Problem(inverse, 0, stop - start, warp=2)


def stirling_rest(z: Any) -> Any:
    x = 1 / sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def digamma_rest(z: Any) -> Any:
    x = 1 / sqrt(z)
    return (mp.log(x) - 0.5 / x - mp.digamma(x)) / z


def lgamma_middle() -> Problem:
    return Problem(lambda u: mp.loggamma(u + 1) / (u * (u - 1)), 0, 7, warp=2)


def digamma_middle() -> Problem:
    root = mp.findroot(mp.digamma, 1.46)
    return Problem(lambda u: mp.digamma(u + 1) / (u + 1 - root), 0, 7, warp=2)


def bessel_near(order: int, limit: int) -> Problem:
    return Problem(lambda z: mp.besseli(order, sqrt(z)) / sqrt(z) ** order, 0, limit**2, pinned=0.5**order)


def bessel_far(order: int, limit: int) -> Problem:
    return Problem(lambda t: mp.besseli(order, 1 / t) * mp.exp(-1 / t) / sqrt(t), 0, 1 / mp.mpf(limit))


def single(problem: Any, m: int, n: int = 0) -> tuple:
    return problem, m, n, np.float32


def double(problem: Any, m: int, n: int = 0) -> tuple:
    return problem, m, n, np.float64


def both(problem: Any, low: tuple[int, ...], high: tuple[int, ...]) -> list[tuple]:
    return [single(problem, *low), double(problem, *high)]


# For each name: what is approximated, and a fit for each precision that uses it.
FITS: dict[str, tuple[str, list[tuple]]] = {
    "EXP": ("(exp(r) - 1) / r, |r| < ln(2) / 2", both(lambda: exponential(1, HALF_LN2), (4,), (10,))),
    "EXP2": ("(2^r - 1) / r, |r| < 1/2", both(lambda: exponential(mp.ln2, 0.5), (4,), (10,))),
    "EXPM1": (
        "(exp(r) - 1 - r) / r^2, |r| < ln(2) / 2",
        both(
            lambda: Problem(lambda r: (mp.expm1(r) - r) / r**2, -HALF_LN2, HALF_LN2, lambda r: r * r / mp.expm1(r)),
            (4,),
            (10,),
        ),
    ),
    "LOG_SINGLE": ("(log(1 + f) - f) / f^2, sqrt(1/2) < 1 + f < sqrt(2)", [single(log_rest, 7)]),
    "LOG_DOUBLE": ("(2 atanh(s) - 2 s) / s^3 in s^2", [double(lambda: atanh_rest(1), 6)]),
    "POW_LOG_SINGLE": ("the same, for float32 powers, which work in float64", [double(lambda: atanh_rest(1), 3)]),
    "POW_EXP_SINGLE": ("(exp(r) - 1) / r, for the same", [double(lambda: exponential(1, HALF_LN2), 5)]),
    "POW_LOG_DOUBLE": ("(2 atanh(s) - 2 s - 2 s^3 / 3) / s^5 in s^2", [double(lambda: atanh_rest(2), 6)]),
    "TANH_SINGLE": ("tanh(x) / x in x^2, |x| < 9", [single(lambda: odd(mp.tanh, 9, pinned=1, warp=2), 4, 4)]),
    "SINH": ("(sinh(x) - x) / x^3 in x^2, |x| < 1", both(lambda: odd_rest(mp.sinh, 1), (2,), (6,))),
    "SIN_HALF_TURN": ("(sin(x) - x) / x^3 in x^2, |x| < 1.6", [single(lambda: odd_rest(mp.sin, 1.6), 3)]),
    "SIN": ("(sin(x) - x) / x^3 in x^2, |x| < 0.8", both(lambda: odd_rest(mp.sin, 0.8), (2,), (5,))),
    "COS": ("(cos(x) - 1) / x^2 in x^2, |x| < 0.8", both(cos_rest, (3,), (6,))),
    "ASIN": ("(asin(x) - x) / x^3 in x^2, |x| < 1/2", both(lambda: odd_rest(mp.asin, 0.5), (4,), (11,))),
    "ATAN": ("(atan(x) - x) / x^3 in x^2, |x| < 1", both(lambda: odd_rest(mp.atan, 1), (7,), (19,))),
    "ERF_SINGLE": ("erf(x) / x in x^2, |x| < 3.92", [single(lambda: odd(mp.erf, 3.92), 5, 5)]),
    "ERF_DOUBLE": ("erf(x) / x in x^2, |x| < 1", [double(lambda: odd(mp.erf, 1), 11)]),
    "ERFCX": (
        "exp(x^2) erfc(x), from 0 to where erfc underflows",
        [
            single(lambda: Problem(erfcx, 0, 10.1, pinned=1, warp=2), 4, 5),
            double(lambda: Problem(erfcx, 0, 27.3, pinned=1, warp=2), 9, 10),
        ],
    ),
    "ERF_INV": (
        "erf_inv(x) / x in w = -log(1 - x^2), up to w = 16 and w = 6.25",
        [single(lambda: Problem(erf_inv_middle, 0, 16), 5, 5), double(lambda: Problem(erf_inv_middle, 0, 6.25), 9, 9)],
    ),
    "ERF_INV_TAIL": (
        "erf_inv(1 - q) in sqrt(-log(q)) - 2.5",
        [single(lambda: erf_inv_tail(2.5, 10.2), 4, 3), double(lambda: erf_inv_tail(2.5, 27.3), 10, 9)],
    ),
    "LGAMMA": ("lgamma(1 + u) / (u (u - 1)), 0 < u < 7", both(lgamma_middle, (4, 4), (9, 9))),
    "STIRLING": (
        "x times the remainder of Stirling's formula, in 1 / x^2, x > 8",
        both(lambda: Problem(stirling_rest, 0, 1 / 64), (1,), (6,)),
    ),
    "DIGAMMA": ("digamma(1 + u) / (1 + u - its root), 0 < u < 7", both(digamma_middle, (4, 4), (8, 8))),
    "DIGAMMA_FAR": (
        "x^2 (log(x) - 1 / 2x - digamma(x)) in 1 / x^2, x > 8",
        both(lambda: Problem(digamma_rest, 0, 1 / 64), (1,), (5,)),
    ),
}
for order in (0, 1):
    FITS[f"I{order}_NEAR"] = (
        f"I{order}(x){' / x' * order} in x^2, up to x = 8 and x = 16",
        [single(lambda k=order: bessel_near(k, 8), 9), double(lambda k=order: bessel_near(k, 16), 21)],
    )
    FITS[f"I{order}_FAR"] = (
        f"sqrt(x) exp(-x) I{order}(x) in 1 / x, beyond that",
        [single(lambda k=order: bessel_far(k, 8), 4), double(lambda k=order: bessel_far(k, 16), 12)],
    )


def listing(values: list[float], indent: int) -> str:
    pad = " " * indent
    return textwrap.fill(
        f"{tuple(values)},", 120, initial_indent=pad, subsequent_indent=pad + " ", break_on_hyphens=False
    )


def block(name: str) -> str:
    """The source text of one approximation."""
    description, fits = FITS[name]
    parts, errors = [], []
    for problem, m, n, dtype in fits:
        top, bottom, error = problem().rounded(m, n, dtype)
        errors.append(f"{error:.1e}")
        indent = 4 * len(fits) if n else 4
        text = f"{listing(top, indent)}\n{listing(bottom, indent)}" if n else listing(top, indent)
        parts.append(f"    (\n{text}\n    )," if n and len(fits) > 1 else text)
    body = "\n".join(parts)
    if len(fits) == 1 and not n:
        body = body.removesuffix(",")
    print(name, *errors, flush=True)
    return f"# {description}; error {' and '.join(errors)}\n{name} = (\n{body}\n)\n"


def main(names: list[str]) -> None:
    old = TARGET.read_text() if names else ""
    kept = {found[2]: found[1] for found in re.finditer(r"^(# [^\n]*\n(\w+) = \(\n.*?^\)\n)", old, re.M | re.S)}
    blocks = [kept[name] if name in kept and name not in names else block(name) for name in FITS]
    TARGET.write_text(HEADER + "\n".join(blocks))


if __name__ == "__main__":
    main(sys.argv[1:])
