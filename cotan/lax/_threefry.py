"""The Threefry-2x32 block cipher with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, scalar_like
from cotan._core.avals import ShapedArray
from cotan._core.typing import DType, Shape
from cotan.lax._arithmetic import add
from cotan.lax._builtin import Builtin
from cotan.lax._convert import convert
from cotan.lax._creation import iota_p
from cotan.lax._elementwise import align_batches, broadcast_shape
from cotan.lax._logic import bitwise_or, bitwise_xor, shift_left, shift_right_logical
from cotan.lax._shapes import reshape

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD = 0xFFFFFFFF
_BLOCK = 1 << 15  # elements that NumPy takes through all the rounds while they are in cache


def _encrypt(
    key: Sequence[Any], x0: Any, x1: Any, plus: Callable[..., Any], mix: Callable[..., Any], word: Callable[[int], Any]
) -> tuple[Any, Any]:
    """The cipher in any arithmetic. `key` has the parity word too, and `mix(x, bits, y)` is x rotated left, xor y."""
    x0, x1 = plus(x0, key[0]), plus(x1, key[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[:4] if group % 2 else _ROTATIONS[4:]:
            x0 = plus(x0, x1)
            x1 = mix(x1, bits, x0)
        x0, x1 = plus(x0, key[group % 3]), plus(plus(x1, key[(group + 1) % 3]), word(group))
    return x0, x1


def encrypt_counters(key: int, start: int, count: int) -> np.ndarray:
    """The (count, 2) words for a few counters from `start`, each in a 64-bit lane of one Python integer.

    For a short array that is ten times quicker than the hundred NumPy calls that the rounds take.
    """
    ones = ((1 << 64 * count) - 1) // ((1 << 64) - 1)
    mask = _WORD * ones
    k0, k1 = key & _WORD, key >> 32
    x0, x1 = _encrypt(
        (k0 * ones, k1 * ones, (k0 ^ k1 ^ _PARITY) * ones),
        0,
        int.from_bytes(np.arange(start, start + count, dtype="<u8").tobytes(), "little"),
        lambda x, y: (x + y) & mask,
        lambda x, bits, y: (x << bits | x >> 32 - bits) & mask ^ y,
        ones.__mul__,
    )
    return np.frombuffer((x0 | x1 << 32).to_bytes(8 * count, "little"), "<u4").reshape(count, 2)


def _encrypt_in_place(k0: np.ndarray, k1: np.ndarray, x0: np.ndarray, x1: np.ndarray) -> None:
    spare = np.empty_like(x0)

    def mix(x: np.ndarray, bits: int, y: np.ndarray) -> np.ndarray:
        np.right_shift(x, 32 - bits, out=spare)
        x <<= bits
        x |= spare
        x ^= y
        return x

    _encrypt((k0, k1, k0 ^ k1 ^ _PARITY), x0, x1, np.ndarray.__iadd__, mix, int)


def join_words(low: Array, high: Array) -> Array:
    """The uint64 that has these two uint32 halves."""
    high = convert(high, dtypes.uint64)
    return bitwise_or(convert(low, dtypes.uint64), shift_left(high, scalar_like(high, 32)))


def split_words(x: Array) -> tuple[Array, Array]:
    """The low and high halves of a uint64."""
    return convert(x, dtypes.uint32), convert(shift_right_logical(x, scalar_like(x, 32)), dtypes.uint32)


def positions(shape: Shape, dtype: DType) -> Array:
    """Each element's position in row-major order."""
    return reshape(iota_p.bind(dtype=dtype, shape=(math.prod(shape),), dimension=0, sharding=None), shape)


def _common_shape(avals: Sequence[Any]) -> Shape:
    if any(aval.dtype != dtypes.uint32 for aval in avals):
        raise TypeError(f"Threefry takes four uint32 arrays, got {', '.join(map(str, avals))}.")
    return broadcast_shape("threefry2x32", avals)


class Threefry(Builtin):
    """The cipher of the counter (c0, c1) under the key (k0, k1), as one result so that it fuses like any other.

    `output` is "xor" for the two words folded into a uint32, or "low_first" or "high_first" for both in a uint64.
    """

    elementwise = True

    def abstract(self, *avals: Any, output: str) -> ShapedArray:
        return ShapedArray(_common_shape(avals), dtypes.uint32 if output == "xor" else dtypes.uint64)

    def reference(self, *words: np.ndarray, output: str) -> np.ndarray:
        shape = np.broadcast_shapes(*(x.shape for x in words))
        size = math.prod(shape)
        keys = [np.broadcast_to(k, shape).reshape(-1) if k.size != 1 else k.reshape(1) for k in words[:2]]
        x0, x1 = (np.broadcast_to(counter, shape).flatten() for counter in words[2:])
        for start in range(0, size, _BLOCK):
            block = slice(start, start + _BLOCK)
            k0, k1 = (k if k.size == 1 else k[block] for k in keys)
            _encrypt_in_place(k0, k1, x0[block], x1[block])
        if output == "xor":
            return (x0 ^ x1).reshape(shape)
        return np.stack((x0, x1) if output == "low_first" else (x1, x0), -1).view(np.uint64).reshape(shape)

    def expand(self, k0: Array, k1: Array, c0: Array, c1: Array, *, output: str) -> Array:
        def word(value: int) -> Array:
            return scalar_like(k0, value)

        def mix(x: Array, bits: int, y: Array) -> Array:
            return bitwise_xor(bitwise_or(shift_left(x, word(bits)), shift_right_logical(x, word(32 - bits))), y)

        x0, x1 = _encrypt((k0, k1, bitwise_xor(bitwise_xor(k0, k1), word(_PARITY))), c0, c1, add, mix, word)
        if output == "xor":
            return bitwise_xor(x0, x1)
        return join_words(x0, x1) if output == "low_first" else join_words(x1, x0)

    def batch(self, args: Sequence[Any], dims: Sequence[int | None], *, output: str) -> tuple[Array, int]:
        aligned, dim = align_batches(args, dims)
        return self.bind(*aligned, output=output), dim


threefry_p = Threefry("threefry")


class Threefry2x32(Builtin):
    """The cipher with each of its two words as a result."""

    multiple_results = True

    def abstract(self, *avals: Any) -> list[ShapedArray]:
        return [ShapedArray(_common_shape(avals), dtypes.uint32)] * 2

    def expand(self, *words: Array) -> list[Array]:
        return list(split_words(threefry_p.bind(*words, output="low_first")))


threefry2x32_p = Threefry2x32("threefry2x32")
