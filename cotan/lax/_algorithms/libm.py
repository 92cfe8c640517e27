"""Private primitives for what hardware or the C library does better than a formula."""

from typing import Any

import numpy as np

from cotan._core.avals import ShapedArray
from cotan.lax import _formula as F
from cotan.lax._elementwise import FLOAT, Elementwise
from cotan.lax._formula import Term


class Libm(Elementwise):
    """`function(*args)` from the C library where `needed`, and `otherwise` elsewhere.

    Compiled code calls it on a rarely taken branch. Only expansions use it, so it has no derivative.
    """

    def abstract(self, needed: ShapedArray, *avals: ShapedArray, function: str) -> ShapedArray:  # type: ignore[override]
        self.check_dtypes(avals)
        return self.result_aval((needed, *avals), avals[0].dtype, False)


def _libm(needed: np.ndarray, otherwise: np.ndarray, *args: np.ndarray, function: str) -> Any:
    return np.where(needed, getattr(np, function)(*[x.astype(np.float64) for x in args]), otherwise)


libm_p = Libm("libm", [], _libm)


def rarely(needed: Term, otherwise: Term, function: str, *args: Term) -> Term:
    return F.apply("libm", needed, otherwise, *args, function=function)


def integer_shifter(x: Term) -> float:
    """Adding this to a float of modest size rounds it to an integer, which then fills the low bits of the sum."""
    return 1.5 * 2.0**x.info.nmant


def _scale(x: Term, n: Term) -> Term:
    # Two factors reach subnormal and infinite results. Shifting left discards the shifter's own bits.
    biased = (n + (integer_shifter(x) + 2 * (x.info.maxexp - 1))).bits
    half = biased >> 1
    return x * (half << x.info.nmant).view(x.dtype) * ((biased - half) << x.info.nmant).view(x.dtype)


# `x * 2**n` for `x` near 1 and a whole float `n`, at most twice the largest exponent in size; NaN if `x` is.
# AVX-512 has it as one instruction.
scale_p = Elementwise("scale", [FLOAT, FLOAT], lambda x, n: np.ldexp(x, n.astype(np.int32)), formula=_scale)
