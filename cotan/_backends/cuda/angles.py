"""Sines and tangents of huge angles, for which the CPU calls the C library. This is Payne and Hanek's reduction."""

import math
from typing import Any

from cotan._core import dtypes
from cotan.lax import _formula as F
from cotan.lax._algorithms.circular import sin_and_cos_reduced
from cotan.lax._formula import Term

_WORD, _MASK = 32, (1 << 32) - 1
_WINDOW = 6  # words of 2/pi that matter for one angle: those before give whole turns, and those after too little
_LEADING, _WORDS = 3, 41  # words before the point, which are 0, and words in all


def _two_over_pi() -> list[int]:
    """Its words, the most significant first. Pi comes from Machin's formula."""
    bits = _WORD * (_WORDS - _LEADING)
    one = 1 << bits + 64

    def arctangent(inverse: int) -> int:
        return sum((-1) ** n * (one // inverse ** (2 * n + 1) // (2 * n + 1)) for n in range(bits // 4))

    whole = (2 * one << bits) // (16 * arctangent(5) - 4 * arctangent(239))
    return [whole >> _WORD * n & _MASK for n in reversed(range(_WORDS))]


def _window(first_bit: Term) -> list[Term]:
    """The words of 2/pi from some bit on, the least significant first."""
    words: list[Any] = _two_over_pi()
    for level in reversed(range(6)):
        skips, count = (first_bit & (_WORD << level)) != 0, _WINDOW + (1 << level)
        words += [0] * (count + (1 << level) - len(words))
        words = [F.where(skips, first_bit.like(0) + words[n + (1 << level)], words[n]) for n in range(count)]
    shift = first_bit & (_WORD - 1)
    return [(((words[n] << _WORD) | words[n + 1]) << shift) >> _WORD for n in reversed(range(_WINDOW))]


def _quarter_turns(x: Term) -> tuple[Term, Term]:
    """The nearest whole number of quarter turns in `|x|`, modulo 4, and the angle that is left."""
    bits = abs(x).view(dtypes.uint64)
    digits = bits & _MASK, (bits >> _WORD) & 0xFFFFF | 0x100000
    # `x` is `digits * 2**(exponent - 1075)`, and the product is to have two bits before its point.
    window = _window((bits >> 52) - (1075 + 2 - _WORD * _LEADING))
    product: list[Any] = [0] * _WINDOW
    for place, digit in enumerate(digits):
        carry: Any = 0
        for n in range(place, _WINDOW):
            total = digit * window[n - place] + product[n] + carry
            product[n], carry = total & _MASK, total >> _WORD
    fraction = ((product[-1] << 34).view(dtypes.int64) >> 34).astype(x.dtype) * 2.0**-30
    for n in range(1, _WINDOW - 1):
        fraction = fraction + product[-1 - n].astype(x.dtype) * 2.0 ** (-30 - _WORD * n)
    return (product[-1] + (1 << 29)) >> 30, fraction * (math.pi / 2)


def of_huge_angle(name: str, angle: Any) -> Any:
    """The "sin", "cos" or "tan" of a float64 that is at least 1 in size."""
    x = Term(angle)
    count, rest = _quarter_turns(x)
    sine, cosine = sin_and_cos_reduced(rest)
    count = count + int(name == "cos")
    even = (count & 1) == 0
    result = F.where(even, sine, cosine)
    if name == "tan":
        result = result / F.where(even, cosine, -sine)
    else:
        result = F.where((count & 2) == 0, result, -result)
    return ((result if name == "cos" else F.flip_sign(result, x)) + (x - x)).value
