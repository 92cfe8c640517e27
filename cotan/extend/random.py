"""The generators behind `cotan.random`, and a way to add one."""

from collections.abc import Callable

from cotan._core.array import Array
from cotan._core.typing import ArrayLike, Shape
from cotan.lax._threefry import threefry2x32_p
from cotan.random._generators import Generator, threefry_2x32
from cotan.random._generators import rbg as rbg_prng_impl
from cotan.random._generators import threefry as threefry_prng_impl
from cotan.random._generators import unsafe_rbg as unsafe_rbg_prng_impl
from cotan.random._keys import seed_keys as random_seed

__all__ = [
    "define_prng_impl",
    "random_seed",
    "rbg_prng_impl",
    "seed_with_impl",
    "threefry2x32_p",
    "threefry_2x32",
    "threefry_prng_impl",
    "unsafe_rbg_prng_impl",
]


def define_prng_impl(
    *,
    key_shape: Shape,
    seed: Callable[[Array], Array],
    split: Callable[[Array, Shape], Array],
    random_bits: Callable[[Array, int, Shape], Array],
    fold_in: Callable[[Array, Array], Array],
    name: str = "<unnamed>",
    tag: str = "?",
) -> Generator:
    """A generator to pass as `impl` to `random.key`. Its functions work on the uint32 words, at most four, of a key."""
    return Generator(key_shape, seed, split, random_bits, fold_in, name, tag)


def seed_with_impl(impl: Generator, seed: ArrayLike) -> Array:
    """A key of the given generator."""
    return random_seed(seed, impl)
