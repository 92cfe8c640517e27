"""Making keys, and deriving new keys from them. A key is typed, from `key`, or raw uint32 words, from `PRNGKey`."""

import operator
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, is_array_like, to_array, typeof
from cotan._core.avals import canonicalize_shape
from cotan._core.config import settings
from cotan._core.source import warn, with_user_line
from cotan._core.typing import ArrayLike, DTypeLike, ShapeLike
from cotan.random._generators import Generator, KeyDType, generators
from cotan.random._primitives import random_fold_in_p, random_seed_p, random_split_p, random_unwrap_p, random_wrap_p
from cotan.random._reuse import consuming


def find_generator(impl: Any, dtype: Any = None) -> Generator:
    """The generator that a name, a key dtype or a generator stands for. None is the configured default."""
    if impl is not None and dtype is not None:
        raise ValueError(with_user_line("Pass either `impl` or `dtype`, not both."))
    spec = impl if dtype is None else dtype
    if spec is None:
        spec = settings.jax_default_prng_impl
    if isinstance(spec, str):
        if spec not in generators:
            raise ValueError(with_user_line(f"unrecognized PRNG implementation {spec!r}. Use one of {[*generators]}."))
        return generators[spec]
    if not isinstance(spec, (KeyDType, Generator)):
        raise TypeError(with_user_line(f"{spec!r} does not name a PRNG implementation. Use one of {[*generators]}."))
    return spec.generator if isinstance(spec, KeyDType) else spec


def is_typed(keys: Any) -> bool:
    return type(getattr(keys, "dtype", None)) is KeyDType


def _typed(name: str, keys: Any) -> Array:
    if is_typed(keys):
        return keys
    if not isinstance(keys, (Array, np.ndarray)):
        raise TypeError(with_user_line(f"{name}: unexpected PRNG key type {type(keys)}. Use random.key(seed)."))
    if settings.jax_legacy_prng_key != "allow":
        message = f"{name} got a raw uint32 key while jax_legacy_prng_key forbids them. Use random.key(seed)."
        if settings.jax_legacy_prng_key == "error":
            raise ValueError(with_user_line(message))
        warn(message)
    return random_wrap_p.bind(keys, impl=find_generator(None))


def one_key(name: str, key: Any) -> Array:
    """The typed form of a function's key argument, which must be a single key."""
    key = _typed(name, key)
    if key.shape:
        raise ValueError(
            with_user_line(
                f"{name} accepts a single key, but was given a key array of shape {key.shape} != (). "
                "Use cotan.vmap for batching."
            )
        )
    return key


def seed_keys(seeds: ArrayLike, impl: Any) -> Array:
    """An array of keys, one for each integer seed."""
    if isinstance(seeds, int):
        seeds = np.int64(seeds)  # so that a large Python integer wraps round, as a NumPy one does
    seeds = to_array(seeds)
    if seeds.aval.kind not in "iu":
        raise TypeError(with_user_line(f"PRNG key seed must be an integer; got dtype {seeds.dtype}."))
    return random_seed_p.bind(seeds, impl=find_generator(impl))


def _seeded(name: str, seed: ArrayLike, generator: Generator) -> Array:
    if is_typed(seed):
        raise TypeError(with_user_line(f"{name} accepts a scalar seed, but was given a PRNG key."))
    if shape := np.shape(seed):
        raise TypeError(
            with_user_line(
                f"{name} accepts a scalar seed, but was given an array of shape {shape} != (). "
                "Use cotan.vmap for batching."
            )
        )
    return seed_keys(seed, generator)


def key(seed: ArrayLike, *, impl: Any = None, dtype: DTypeLike = None) -> Array:
    """A key made from an integer. `dtype` or `impl` names the generator: 'threefry2x32', 'rbg' or 'unsafe_rbg'."""
    return _seeded("key", seed, find_generator(impl, dtype))


def PRNGKey(seed: ArrayLike, *, impl: Any = None) -> Array:
    """A raw key made from an integer: the uint32 words of `key(seed)`."""
    typed = _seeded("PRNGKey", seed, find_generator(impl))
    return typed if settings.jax_enable_custom_prng else random_unwrap_p.bind(typed)


def _like(original: Any, keys: Array) -> Array:
    return keys if is_typed(original) else random_unwrap_p.bind(keys)


_split = consuming(random_split_p.bind)


def split(key: ArrayLike, num: int | ShapeLike = 2) -> Array:
    """An array of new, independent keys. `num` is how many, or their shape."""
    shape = canonicalize_shape(num if isinstance(num, (tuple, list)) else (num,))
    return _like(key, _split(one_key("split", key), shape=shape))


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """A new key that depends on `key` and on a 32-bit integer."""
    if isinstance(data, int):
        data = np.uint32(operator.index(data))
    if not is_array_like(data) or typeof(data).shape:
        raise TypeError(with_user_line(f"fold_in accepts a scalar, but was given {data!r}. Use cotan.vmap."))
    data = lax.convert_element_type(data, dtypes.uint32)
    return _like(key, random_fold_in_p.bind(one_key("fold_in", key), data))


def clone(key: ArrayLike) -> Array:
    """A key equal to `key`, as a sign that it is used twice on purpose."""
    return _like(key, random_wrap_p.bind(key_data(key), impl=_typed("clone", key).dtype.generator))


def key_data(keys: ArrayLike) -> Array:
    """The uint32 words of an array of keys, in trailing axes."""
    return random_unwrap_p.bind(_typed("key_data", keys))


def wrap_key_data(key_bits_array: ArrayLike, *, impl: Any = None, dtype: DTypeLike = None) -> Array:
    """The typed keys that have these words: the inverse of `key_data`."""
    return random_wrap_p.bind(key_bits_array, impl=find_generator(impl, dtype))


def key_impl(keys: ArrayLike) -> Any:
    """The generator of an array of keys, in a form that `key` and `wrap_key_data` take as `impl`."""
    generator = _typed("key_impl", keys).dtype.generator
    return generator.name if generator in generators.values() else generator


def key_dtype(impl_spec: Any = None) -> KeyDType:
    """The dtype of a generator's keys."""
    return find_generator(impl_spec).dtype
