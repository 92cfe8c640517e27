"""XLA's two sources of randomness: a counter-based generator with an explicit state, and a stateful uniform."""

import enum
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, scalar, scalar_like, typeof
from cotan._core.avals import ShapedArray, canonicalize_shape
from cotan._core.primitive import Effect
from cotan._core.sharding import check_unsplit
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape, ShapeLike
from cotan.interpreters import batching
from cotan.lax._arithmetic import add, mul, rem, sub
from cotan.lax._builtin import Builtin
from cotan.lax._convert import bitcast_convert_type_p, convert
from cotan.lax._logic import bitwise_xor, lt, select_n_p, shift_right_logical
from cotan.lax._opaque import host_call_p
from cotan.lax._shapes import broadcast, reshape
from cotan.lax._slicing import concatenate, index_in_dim, slice_in_dim
from cotan.lax._threefry import join_words, positions, split_words, threefry2x32_p, threefry_p

__all__ = ["RandomAlgorithm", "rng_bit_generator", "rng_bit_generator_p", "rng_uniform", "rng_uniform_p"]


class RandomAlgorithm(enum.IntEnum):
    """The generators that `rng_bit_generator` offers. The default is Philox."""

    RNG_DEFAULT = 0
    RNG_THREE_FRY = 1
    RNG_PHILOX = 2

    __str__ = enum.Enum.__str__


def _interleave(parts: Sequence[Array], axis: int) -> Array:
    """Arrays of one shape merged along `axis`, an element of each in turn."""
    before, after = parts[0].shape[: axis + 1], parts[0].shape[axis + 1 :]
    merged = concatenate([reshape(x, (*before, 1, *after)) for x in parts], axis + 1)
    return reshape(merged, (*before[:-1], before[-1] * len(parts), *after))


def _philox(key: Array, counter: Array, shape: Shape, wide: bool) -> tuple[Array, int]:
    """Philox-4x32 with ten rounds. The 128-bit counter has the key as its upper half."""
    size = math.prod(shape)
    blocks = -(-size // (2 if wide else 4))
    low = add(positions((blocks,), dtypes.uint64), counter)
    x0, x1, x2, x3 = *split_words(low), *split_words(add(convert(lt(low, counter), dtypes.uint64), key))
    k0, k1 = split_words(key)
    for _ in range(10):
        low0, high0 = split_words(mul(convert(x0, dtypes.uint64), scalar_like(key, 0xD2511F53)))
        low2, high2 = split_words(mul(convert(x2, dtypes.uint64), scalar_like(key, 0xCD9E8D57)))
        x0, x1, x2, x3 = bitwise_xor(bitwise_xor(high2, x1), k0), low2, bitwise_xor(bitwise_xor(high0, x3), k1), low0
        k0, k1 = add(k0, scalar_like(k0, 0x9E3779B9)), add(k1, scalar_like(k1, 0xBB67AE85))
    stream = _interleave([join_words(x0, x1), join_words(x2, x3)] if wide else [x0, x1, x2, x3], 0)
    return reshape(slice_in_dim(stream, 0, size), shape), blocks


def _threefry(key: Array, counter: Array, shape: Shape, wide: bool) -> tuple[Array, int]:
    def operands(counted: Shape) -> tuple[Array, ...]:
        return *split_words(key), *split_words(add(positions(counted, dtypes.uint64), counter))

    if wide:
        return threefry_p.bind(*operands(shape), output="low_first"), math.prod(shape)
    # A block's two words are neighbours along the first axis of even length, or else along the longest.
    sizes = shape or (1,)
    axis = next((axis for axis, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    halved = (*sizes[:axis], (sizes[axis] + 1) // 2, *sizes[axis + 1 :])
    words = _interleave(threefry2x32_p.bind(*operands(halved)), axis)
    return reshape(slice_in_dim(words, 0, sizes[axis], axis=axis), shape), math.prod(halved)


class RngBitGenerator(Builtin):
    """The next state and an array of bits. The state is a 64-bit key and then a 64-bit counter."""

    multiple_results = True

    def abstract(self, key: Any, *, shape: Shape, dtype: DType, **params: Any) -> list[ShapedArray]:
        if (key.shape, key.dtype) not in (((4,), dtypes.uint32), ((2,), dtypes.uint64)):
            raise TypeError(f"rng_bit_generator needs a state of type uint32[4] or uint64[2], got {key}.")
        return [key, ShapedArray(shape, dtype)]

    def expand(self, key: Array, *, shape: Shape, dtype: DType, algorithm: int, **params: Any) -> list[Array]:
        self.abstract(typeof(key), shape=shape, dtype=dtype)
        narrow = typeof(key).dtype == dtypes.uint32
        state = bitcast_convert_type_p.bind(reshape(key, (2, 2)), new_dtype=dtypes.uint64) if narrow else key
        secret, counter = (index_in_dim(state, i, keepdims=False) for i in range(2))
        generate = _threefry if algorithm == RandomAlgorithm.RNG_THREE_FRY else _philox
        bits, used = generate(secret, counter, shape, dtype == dtypes.uint64)
        parts = [secret, add(counter, scalar_like(counter, used))]
        if narrow:
            parts = [word for part in parts for word in split_words(part)]
        return [concatenate([reshape(part, (1,)) for part in parts], 0), convert(bits, dtype)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, shape: Shape, **params: Any) -> Any:
        # JAX draws the whole batch from the first state, and documents that, so seeded results depend on it.
        states = batching.moveaxis(args[0], dims[0], 0)
        count = typeof(states).shape[0]
        if count == 0:
            return [states, broadcast(scalar(0, ShapedArray((), params["dtype"])), (0, *shape))], [0, 0]
        state, bits = self.bind(index_in_dim(states, 0, keepdims=False), shape=(count, *shape), **params)
        return [concatenate([broadcast(state, (1,)), slice_in_dim(states, 1, count)], 0), bits], [0, 0]


rng_bit_generator_p = RngBitGenerator("rng_bit_generator")


def rng_bit_generator(
    key: ArrayLike,
    shape: ShapeLike,
    dtype: DTypeLike = np.uint32,
    algorithm: RandomAlgorithm = RandomAlgorithm.RNG_DEFAULT,
    *,
    out_sharding: Any = None,
) -> tuple[Array, Array]:
    """The next state of a counter-based generator, and random unsigned integers. Prefer `cotan.random`."""
    check_unsplit(out_sharding)
    dtype = dtypes.canonicalize_dtype(dtype)
    if dtype not in (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64):
        raise TypeError(f"rng_bit_generator: unsupported dtype {dtype}. Use an unsigned integer type.")
    state, bits = rng_bit_generator_p.bind(
        key, shape=canonicalize_shape(shape), dtype=dtype, algorithm=RandomAlgorithm(algorithm), out_sharding=None
    )
    return state, bits


_DRAWS_ENTROPY = frozenset({Effect()})  # so that two draws are never merged


def _entropy() -> list[np.ndarray]:
    return [np.array(word) for word in np.frombuffer(os.urandom(8), np.uint32)]


class RngUniform(Builtin):
    """Uniform samples under a key that comes from the operating system at every run."""

    def abstract(self, a: Any, b: Any, *, shape: Shape) -> ShapedArray:
        if a.dtype != b.dtype or a.shape or b.shape or a.kind not in "iuf":
            raise ValueError(f"The bounds of rng_uniform must be real scalars of one dtype, got {a} and {b}.")
        return ShapedArray(shape, a.dtype, a.weak_type and b.weak_type)

    def effects(self, *avals: Any, shape: Shape) -> frozenset[Any]:
        return _DRAWS_ENTROPY

    def expand(self, a: Array, b: Array, *, shape: Shape) -> Array:
        out, word = self.abstract(typeof(a), typeof(b), shape=shape), ShapedArray((), dtypes.uint32)
        key = host_call_p.bind(function=_entropy, result_avals=(word, word), call_effects=_DRAWS_ENTROPY)
        bits = threefry_p.bind(*key, *split_words(positions(shape, dtypes.uint64)), output="low_first")
        if out.kind != "f":
            low, high = convert(a, dtypes.uint64), convert(b, dtypes.uint64)
            return convert(add(low, rem(bits, sub(high, low))), out.dtype, out.weak_type)
        low, high = convert(a, dtypes.float64), convert(b, dtypes.float64)
        steps = convert(shift_right_logical(bits, scalar_like(bits, 11)), dtypes.float64)
        x = convert(add(low, mul(mul(steps, scalar_like(low, 2.0**-53)), sub(high, low))), out.dtype, out.weak_type)
        return select_n_p.bind(lt(x, b), a, x)  # Rounding can reach the upper bound.


rng_uniform_p = RngUniform("rng_uniform")


def rng_uniform(a: ArrayLike, b: ArrayLike, shape: ShapeLike) -> Array:
    """Samples from [a, b) that differ at every run and cannot be reproduced. Prefer `cotan.random`."""
    return rng_uniform_p.bind(a, b, shape=canonicalize_shape(shape))
