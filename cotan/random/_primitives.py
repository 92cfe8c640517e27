"""The primitives on arrays of keys. Each leaves the work to the keys' generator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, ArrayImpl, to_array
from cotan._core.avals import ShapedArray
from cotan._core.config import settings
from cotan._core.typing import Shape
from cotan.interpreters import batching
from cotan.lax._builtin import Builtin
from cotan.lax._elementwise import align_batches, broadcast_shape
from cotan.lax._threefry import encrypt_counters
from cotan.random._generators import UNSIGNED, Generator, KeyDType, threefry

_FEW = 128  # elements up to which Python's integers beat NumPy


def _generator(keys: Any) -> Generator:
    if not isinstance(keys.dtype, KeyDType):
        raise TypeError(f"Expected an array of PRNG keys, got dtype {keys.dtype}. Use random.wrap_key_data.")
    return keys.dtype.generator


def _few_words(keys: ArrayImpl, shape: Shape) -> np.ndarray | None:
    """Threefry's words for a small eager draw from one key, or None in any other case."""
    if keys.dtype is not threefry.dtype or keys.shape or not settings.jax_threefry_partitionable:
        return None
    size = math.prod(shape)
    return encrypt_counters(int(keys._numpy()), 0, size) if 0 < size <= _FEW else None


def _keys_from_words(words: np.ndarray, shape: Shape, dtype: KeyDType) -> ArrayImpl:
    return ArrayImpl(ShapedArray(shape, dtype), words.view(dtype.storage).reshape(shape).copy())


class _OnKeys(Builtin):
    compiles_eagerly = True  # `evaluate` has shortcuts that read keys on the host


class _OnLeadingAxes(_OnKeys):
    """A primitive whose one operand's leading axes are also its result's."""

    def batch(self, args: Sequence[Any], dims: Sequence[int], **params: Any) -> tuple[Array, int]:
        return self.bind(*args, **params), dims[0]


class RandomSeed(_OnLeadingAxes):
    def abstract(self, seeds: Any, *, impl: Generator) -> ShapedArray:
        return ShapedArray(seeds.shape, impl.dtype)

    def expand(self, seeds: Array, *, impl: Generator) -> Array:
        return impl.seed_keys(to_array(seeds))


class RandomWrap(_OnKeys):
    def abstract(self, words: Any, *, impl: Generator) -> ShapedArray:
        return ShapedArray(impl.keys_shape(words), impl.dtype)

    def evaluate(self, words: ArrayImpl, *, impl: Generator) -> Array:
        if impl is not threefry:
            return impl.pack(words)
        return _keys_from_words(words._numpy(), impl.keys_shape(words.aval), impl.dtype)

    def expand(self, words: Array, *, impl: Generator) -> Array:
        return impl.pack(words)

    def batch(self, args: Sequence[Any], dims: Sequence[int], **params: Any) -> tuple[Array, int]:
        return self.bind(batching.moveaxis(args[0], dims[0], 0), **params), 0


class RandomUnwrap(_OnLeadingAxes):
    def abstract(self, keys: Any) -> ShapedArray:
        return ShapedArray(keys.shape + _generator(keys).key_shape, dtypes.uint32)

    def evaluate(self, keys: ArrayImpl) -> Array:
        return ArrayImpl(self.abstract(keys.aval), keys.dtype.numpy_words(keys._numpy()).copy())

    def expand(self, keys: Array) -> Array:
        return _generator(keys).unpack(keys)


class RandomSplit(_OnLeadingAxes):
    def abstract(self, keys: Any, *, shape: Shape) -> ShapedArray:
        return ShapedArray(keys.shape + shape, _generator(keys).dtype)

    def evaluate(self, keys: ArrayImpl, *, shape: Shape) -> Array:
        words = _few_words(keys, shape)
        return self.expand(keys, shape=shape) if words is None else _keys_from_words(words, shape, keys.dtype)

    def expand(self, keys: Array, *, shape: Shape) -> Array:
        return _generator(keys).split_keys(keys, shape)


class RandomBits(_OnLeadingAxes):
    def abstract(self, keys: Any, *, bit_width: int, shape: Shape) -> ShapedArray:
        _generator(keys)
        return ShapedArray(keys.shape + shape, UNSIGNED[bit_width])

    def evaluate(self, keys: ArrayImpl, *, bit_width: int, shape: Shape) -> Array:
        if (words := _few_words(keys, shape)) is None:
            return self.expand(keys, bit_width=bit_width, shape=shape)
        dtype = UNSIGNED[bit_width]
        bits = words[:, ::-1].copy().view(dtype) if bit_width == 64 else (words[:, 0] ^ words[:, 1]).astype(dtype)
        return ArrayImpl(ShapedArray(shape, dtype), bits.reshape(shape))

    def expand(self, keys: Array, *, bit_width: int, shape: Shape) -> Array:
        return _generator(keys).draw_bits(keys, bit_width, shape)


class RandomFoldIn(_OnKeys):
    """Keys and data broadcast, as the operands of `add` do."""

    def abstract(self, keys: Any, data: Any) -> ShapedArray:
        return ShapedArray(broadcast_shape(self.name, (keys, data)), _generator(keys).dtype)

    def evaluate(self, keys: ArrayImpl, data: ArrayImpl) -> Array:
        if keys.dtype is not threefry.dtype or keys.shape or data.shape or data.dtype != dtypes.uint32:
            return self.expand(keys, data)
        return _keys_from_words(encrypt_counters(int(keys._numpy()), int(data._numpy()), 1), (), keys.dtype)

    def expand(self, keys: Array, data: Array) -> Array:
        return _generator(keys).fold_into_keys(keys, to_array(data))

    def batch(self, args: Sequence[Any], dims: Sequence[int | None]) -> tuple[Array, int]:
        aligned, dim = align_batches(args, dims)
        return self.bind(*aligned), dim


random_seed_p = RandomSeed("random_seed")
random_wrap_p = RandomWrap("random_wrap")
random_unwrap_p = RandomUnwrap("random_unwrap")
random_split_p = RandomSplit("random_split")
random_bits_p = RandomBits("random_bits")
random_fold_in_p = RandomFoldIn("random_fold_in")
