"""The generators behind keys, and the dtypes of their keys."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, ArrayImpl, scalar, to_array
from cotan._core.avals import ShapedArray
from cotan._core.config import settings
from cotan._core.sizes import at_most
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, Shape
from cotan._transforms.vmap import vmap
from cotan.lax._convert import convert
from cotan.lax._threefry import positions, split_words, threefry2x32_p, threefry_p

_ZERO = scalar(0, ShapedArray((), dtypes.uint32))
UNSIGNED = {8: dtypes.uint8, 16: dtypes.uint16, 32: dtypes.uint32, 64: dtypes.uint64}
generators: dict[str, "Generator"] = {}  # the built-in ones, by name


def bitcast(x: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type_p.bind(x, new_dtype=dtype)


class KeyDType(dtypes.ExtendedDType):
    """The dtype of one generator's keys. A key's 32-bit words are packed into one element, the first lowest."""

    type = dtypes.prng_key

    def __init__(self, generator: "Generator") -> None:
        self.generator, self.name = generator, f"key<{generator.tag}>"
        self.words = math.prod(generator.key_shape)
        self.storage = dtypes.uint64 if self.words <= 2 else dtypes.complex128

    def format_array(self, keys: ArrayImpl) -> str:
        return f"Array({keys.shape}, dtype={self.name}) overlaying:\n{self.numpy_words(keys._numpy())}"

    def numpy_words(self, stored: np.ndarray) -> np.ndarray:
        words = stored[..., None].view(np.uint32)[..., : self.words]
        return words.reshape(stored.shape + self.generator.key_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.generator, "dtype")


class Generator:
    """A generator, given by four functions on the uint32 words of one key. Its methods take whole arrays of keys."""

    def __init__(
        self,
        key_shape: Shape,
        seed: Callable[[Array], Array],
        split: Callable[[Array, Shape], Array],
        random_bits: Callable[[Array, int, Shape], Array],
        fold_in: Callable[[Array, Array], Array],
        name: str,
        tag: str,
    ) -> None:
        if not 1 <= math.prod(key_shape) <= 4:
            raise ValueError(with_user_line(f"A key holds one to four 32-bit words, but key_shape is {key_shape}."))
        self.key_shape, self.name, self.tag = tuple(key_shape), name, tag
        self.seed, self.split, self.random_bits, self.fold_in = seed, split, random_bits, fold_in
        self.dtype = KeyDType(self)

    def __repr__(self) -> str:
        return self.tag

    def __reduce__(self) -> tuple[Any, ...]:
        if generators.get(self.name) is self:
            return _built_in, (self.name,)
        return Generator, (self.key_shape, self.seed, self.split, self.random_bits, self.fold_in, self.name, self.tag)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Generator":
        return self

    def keys_shape(self, words: Any) -> Shape:
        """The shape of the array of keys that words of this type make."""
        rank = words.ndim - len(self.key_shape)
        if rank < 0 or words.shape[rank:] != self.key_shape or words.dtype != dtypes.uint32:
            raise TypeError(
                with_user_line(
                    f"Expected a PRNG key, or uint32 key data whose shape ends in {self.key_shape} for {self.name}, "
                    f"but got {words.str_short()}. Make a key with random.key(seed)."
                )
            )
        return words.shape[:rank]

    def pack(self, words: Array) -> Array:
        shape, count = self.keys_shape(words.aval), self.dtype.words
        capacity = self.dtype.itemsize // 4
        flat = lax.reshape(words, (*shape, count))
        if count < capacity:
            flat = lax.pad(flat, _ZERO, [(0, 0, 0)] * len(shape) + [(0, capacity - count, 0)])
        if capacity == 2:
            return bitcast(bitcast(flat, dtypes.uint64), self.dtype)
        halves = bitcast(lax.reshape(flat, (*shape, 2, 2)), dtypes.float64)
        return bitcast(lax.complex(*(lax.index_in_dim(halves, i, len(shape), False) for i in range(2))), self.dtype)

    def unpack(self, keys: Array) -> Array:
        stored = bitcast(keys, self.dtype.storage)
        parts = [stored] if stored.dtype == dtypes.uint64 else [lax.real(stored), lax.imag(stored)]
        words = lax.concatenate([bitcast(part, dtypes.uint32) for part in parts], keys.ndim)
        return lax.reshape(lax.slice_in_dim(words, 0, self.dtype.words, axis=keys.ndim), keys.shape + self.key_shape)

    def seed_keys(self, seeds: Array) -> Array:
        return self.pack(_over_axes(self.seed, seeds.ndim)(seeds))

    def split_keys(self, keys: Array, shape: Shape) -> Array:
        return self.pack(_over_axes(lambda words: self.split(words, shape), keys.ndim)(self.unpack(keys)))

    def fold_into_keys(self, keys: Array, data: Array) -> Array:
        shape = lax.broadcast_shapes(keys.shape, data.shape)
        fold_in = self.fold_in
        operands = [lax.broadcast_to_rank(x, len(shape)) for x in (keys, data)]
        for axis, size in reversed(list(enumerate(shape))):
            fold_in = vmap(fold_in, in_axes=tuple(0 if x.shape[axis] == size else None for x in operands))
        keys, data = (lax.squeeze(x, [i for i, size in enumerate(shape) if x.shape[i] != size]) for x in operands)
        return self.pack(fold_in(self.unpack(keys), data))

    def draw_bits(self, keys: Array, width: int, shape: Shape) -> Array:
        return _over_axes(lambda words: self.random_bits(words, width, shape), keys.ndim)(self.unpack(keys))


def _built_in(name: str) -> Generator:
    return generators[name]


def _over_axes(function: Callable[..., Array], count: int) -> Callable[..., Array]:
    return functools.reduce(lambda inner, _: vmap(inner), range(count), function)


def threefry_2x32(keypair: Any, count: ArrayLike) -> Array:
    """Encrypt a uint32 array under a key of two words. Its first half and its second make up the counters."""
    k0, k1 = map(to_array, keypair)
    count = to_array(count)
    if any(x.dtype != dtypes.uint32 for x in (k0, k1, count)):
        raise TypeError(with_user_line(f"threefry_2x32 needs uint32, got {k0.dtype}, {k1.dtype} and {count.dtype}."))
    size, half = count.size, (count.size + 1) // 2
    flat = lax.pad(lax.reshape(count, (size,)), _ZERO, [(0, size % 2, 0)])
    words = lax.concatenate(threefry2x32_p.bind(k0, k1, *lax.split(flat, (half, half))), 0)
    return lax.reshape(lax.slice_in_dim(words, 0, size), count.shape)


def _unpartitioned_bits(key: Array, width: int, shape: Shape) -> Array:
    """The stream that JAX had before version 0.5, for `jax_threefry_partitionable=False`."""
    size = math.prod(shape)
    count = -(-size * width // 32)
    if at_most(1 << 32, count):
        raise ValueError(with_user_line("Drawing 2**32 words or more at once needs jax_threefry_partitionable."))
    if width == 64:
        counters = lax.split(positions((count,), dtypes.uint32), (size, size))
        return lax.reshape(threefry_p.bind(*key, *counters, output="high_first"), shape)
    pieces = bitcast(threefry_2x32(key, positions((count,), dtypes.uint32)), UNSIGNED[width])
    return lax.reshape(lax.slice_in_dim(lax.reshape(pieces, (pieces.size,)), 0, size), shape)


class Threefry(Generator):
    """The default generator. Element `i` of a draw, or of a split, is the cipher of `i` under the key."""

    def __init__(self) -> None:
        super().__init__(
            (2,),
            lambda seed: self.unpack(self.seed_keys(to_array(seed))),
            lambda words, shape: self.unpack(self.split_keys(self.pack(to_array(words)), tuple(shape))),
            lambda words, width, shape: self.draw_bits(self.pack(to_array(words)), width, tuple(shape)),
            lambda words, data: self.unpack(self.fold_into_keys(self.pack(to_array(words)), to_array(data))),
            "threefry2x32",
            "fry",
        )

    def _encrypt_positions(self, keys: Array, shape: Shape, output: str) -> Array:
        words = split_words(bitcast(keys, dtypes.uint64))
        counters = (1,) * keys.ndim + shape
        if keys.ndim:
            words = tuple(lax.reshape(word, keys.shape + (1,) * len(shape)) for word in words)
        if not at_most((1 << 32) + 1, math.prod(shape)):
            low, high = positions(counters, dtypes.uint32), _ZERO
        else:
            low, high = split_words(positions(counters, dtypes.uint64))
        return threefry_p.bind(*words, high, low, output=output)

    def seed_keys(self, seeds: Array) -> Array:
        # The seed's low half is the key's second word.
        wide = convert(seeds if seeds.dtype.itemsize == 8 else convert(seeds, dtypes.uint32), dtypes.uint64)
        half = scalar(32, ShapedArray((), dtypes.uint64))
        return bitcast(lax.bitwise_or(lax.shift_left(wide, half), lax.shift_right_logical(wide, half)), self.dtype)

    def split_keys(self, keys: Array, shape: Shape) -> Array:
        if not settings.jax_threefry_partitionable:
            return self.pack(self.draw_bits(keys, 32, (*shape, 2)))
        return bitcast(self._encrypt_positions(keys, shape, "low_first"), self.dtype)

    def fold_into_keys(self, keys: Array, data: Array) -> Array:
        words = split_words(bitcast(keys, dtypes.uint64))
        return bitcast(threefry_p.bind(*words, _ZERO, convert(data, dtypes.uint32), output="low_first"), self.dtype)

    def draw_bits(self, keys: Array, width: int, shape: Shape) -> Array:
        if not settings.jax_threefry_partitionable:
            return _over_axes(lambda words: _unpartitioned_bits(words, width, shape), keys.ndim)(self.unpack(keys))
        bits = self._encrypt_positions(keys, shape, "high_first" if width == 64 else "xor")
        return convert(bits, UNSIGNED[width]) if width < 32 else bits


threefry = Threefry()


def _rbg_seed(seed: Array) -> Array:
    return lax.concatenate([threefry.seed(seed)] * 2, 0)


def _rbg_split(words: Array, shape: Shape) -> Array:
    return lax.concatenate([threefry.split(half, shape) for half in lax.split(words, (2, 2))], len(shape))


def _rbg_fold_in(words: Array, data: Array) -> Array:
    return lax.concatenate([threefry.fold_in(half, data) for half in lax.split(words, (2, 2))], 0)


def _rbg_bits(words: Array, width: int, shape: Shape) -> Array:
    params = {"algorithm": lax.RandomAlgorithm.RNG_DEFAULT, "out_sharding": None}
    return lax.rng_bit_generator_p.bind(words, shape=tuple(shape), dtype=UNSIGNED[width], **params)[1]


def _unsafe_rbg_split(words: Array, shape: Shape) -> Array:
    blocks = _rbg_bits(words, 32, (10 * math.prod(shape), 4))
    return lax.reshape(lax.slice_in_dim(blocks, 0, None, 10), (*shape, 4))


def _unsafe_rbg_fold_in(words: Array, data: Array) -> Array:
    return lax.bitwise_xor(words, lax.index_in_dim(_rbg_bits(_rbg_seed(data), 32, (10, 4)), 9, keepdims=False))


rbg = Generator((4,), _rbg_seed, _rbg_split, _rbg_bits, _rbg_fold_in, "rbg", "rbg")
unsafe_rbg = Generator((4,), _rbg_seed, _unsafe_rbg_split, _rbg_bits, _unsafe_rbg_fold_in, "unsafe_rbg", "urbg")
generators.update({generator.name: generator for generator in (threefry, rbg, unsafe_rbg)})
