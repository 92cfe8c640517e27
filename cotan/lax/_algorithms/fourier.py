"""The fast Fourier transform in real arithmetic.

Signals are the columns of a pair of real matrices, so that every step works along contiguous rows. A length made of 2,
3 and 5 is done by butterflies. Other short ones are a few Stockham passes, each one batched matrix product with its
twiddle factors multiplied in. A long transform is two shorter ones (Bailey's four steps), and a length with a large
prime factor becomes a convolution (Bluestein).
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from cotan import lax
from cotan._core.array import Array, ArrayImpl, scalar_like
from cotan._core.avals import ShapedArray
from cotan._core.sizes import is_symbolic, typical
from cotan._core.typing import Shape
from cotan.interpreters.batching import moveaxis

Parts = Sequence[Array]  # the real and the imaginary part of an array, or a real array alone

_LARGEST_PRIME = 127  # beyond which a convolution costs less than a matrix
_LONGEST_PASSES = 1024  # beyond which the passes' matrices crowd the cache
_LONGEST_BUTTERFLIES = 4096  # beyond which a block of columns outgrows the cache
_LONGEST_COLUMNS = 1 << 14  # beyond which no block fits in the cache
_LANES = 16  # the fewest columns that keep a matrix product busy
_LINE = 64  # bytes in a row of the narrowest block
_BLOCK = 1 << 15  # bytes of each part that stay in cache from pass to pass


def _prime_factors(n: int) -> list[int]:
    factors, p = [], 2
    while p * p <= n:
        while n % p == 0:
            factors.append(p)
            n //= p
        p += 1
    return factors + [n] * (n > 1)


def _balanced(n: int, count: int) -> list[int]:
    """`n` as a product of `count` numbers of similar size, in ascending order."""
    groups = [1] * count
    for p in reversed(_prime_factors(n)):
        groups[groups.index(min(groups))] *= p
    return sorted(groups)


def fast_length(n: int) -> int:
    """A length of at least `n`, and not much more, that has only small factors."""
    return min(odd << ((n - 1) // odd).bit_length() for odd in (1, 3, 5, 7, 9, 15))


def _radices(n: int, columns: int) -> list[int]:
    """The cheapest passes for a length. Each costs its radix in arithmetic, and about two more in loads and stores."""
    if typical(columns) < _LANES:
        return [n]
    choices = [_balanced(n, count) for count in range(1, len(_prime_factors(n)) + 1)]
    return min(choices, key=lambda radices: sum(radices) + 2 * len(radices))


def roots_of_unity(powers: np.ndarray, n: int) -> np.ndarray:
    """`exp(-2 pi i powers / n)`, reduced to an eighth of a turn so that it is exact on the axes and symmetric."""
    quarters, rest = np.divmod(8 * (powers % n) + n, 2 * n)
    angle = (rest - n) * (np.pi / (4 * n))
    return (np.cos(angle) - 1j * np.sin(angle)) * np.array([1, -1j, -1, 1j])[quarters % 4]


def _constant(value: np.ndarray, like: Array) -> Array:
    return ArrayImpl(ShapedArray(value.shape, like.dtype), np.ascontiguousarray(value, like.dtype))


def _times(z: Parts, factors: np.ndarray) -> Parts:
    """Multiply by complex constants."""
    (x, y), c, s = z, _constant(factors.real, z[0]), _constant(factors.imag, z[0])
    return lax.sub(lax.mul(x, c), lax.mul(y, s)), lax.add(lax.mul(x, s), lax.mul(y, c))


def _reshape(z: Parts, *shape: int) -> Parts:
    return [lax.reshape(x, shape) for x in z]


def _pad(x: Array, axis: int, before: int, after: int) -> Array:
    """Add zeros along an axis, or with a negative count cut elements off."""
    config = [(before, after, 0) if other == axis else (0, 0, 0) for other in range(x.ndim)]
    return lax.pad(x, scalar_like(x, 0), config) if before or after else x


@functools.lru_cache(maxsize=32)
def _pass_matrices(radices: tuple[int, ...], dtype: np.dtype) -> Array:
    """The first radix's pass: for each value of the other digits, a matrix from (digit, part) to (part, frequency)."""
    radix, rest = radices[0], math.prod(radices[1:])
    positions = np.arange(rest).reshape(radices[1:]).T.reshape(rest, 1, 1)
    frequency, digit = np.ogrid[:radix, :radix]
    w = roots_of_unity(frequency * (digit * rest + positions), radix * rest)
    blocks = np.block([[w.real, -w.imag], [w.imag, w.real]]).reshape(rest, 2 * radix, 2, radix).swapaxes(2, 3)
    value = np.ascontiguousarray(blocks, dtype).reshape(*radices[:0:-1], 2 * radix, 2 * radix)
    return ArrayImpl(ShapedArray(value.shape, dtype), value)


def _passes(z: Parts) -> Parts:
    n, columns = z[0].shape
    radices = tuple(_radices(n, columns))
    state = lax.concatenate(_reshape(z, radices[0], 1, n // radices[0] * columns), 1)
    # The axes become the digits of the position in reverse, the part, the frequencies found so far, and the columns.
    # A pass replaces the last digit, so it reads the one before just as that was written.
    state = lax.reshape(state, (2 * radices[0], *radices[1:], columns))
    state = lax.transpose(state, (*reversed(range(len(radices))), len(radices)))
    for done in range(len(radices)):
        matrices = _pass_matrices(radices[done:], state.dtype)
        state = lax.reshape(state, (*matrices.shape[:-1], math.prod(radices[:done]) * columns))
        batch = tuple(range(state.ndim - 2))
        state = lax.dot_general(matrices, state, (((len(batch) + 1,), (len(batch),)), (batch, batch)), "highest")
    state = lax.reshape(state, (2, n, columns))
    return [lax.index_in_dim(state, part, keepdims=False) for part in range(2)]


def _small_transform(points: list[Parts]) -> list[Parts]:
    """The transform of 2, 3, 4 or 5 points, written out."""

    def plus(a: Parts, b: Parts) -> Parts:
        return [x + y for x, y in zip(a, b)]

    def minus(a: Parts, b: Parts) -> Parts:
        return [x - y for x, y in zip(a, b)]

    def turned(a: Parts, b: Parts) -> list[Parts]:
        """`a - ib` and `a + ib`."""
        return [(a[0] + b[1], a[1] - b[0]), (a[0] - b[1], a[1] + b[0])]

    count, first = len(points), points[0]
    if count == 2:
        return [plus(*points), minus(*points)]
    if count == 4:
        even, odd = _small_transform(points[::2]), _small_transform(points[1::2])
        one, three = turned(even[1], odd[1])
        return [plus(even[0], odd[0]), one, minus(even[0], odd[0]), three]
    pairs = range(1, count // 2 + 1)
    sums, differences = ([combine(points[n], points[-n]) for n in pairs] for combine in (plus, minus))
    results = [functools.reduce(plus, sums, first)] * count
    for k in pairs:
        roots = roots_of_unity(k * np.array(pairs), count)
        cosines: Parts = functools.reduce(plus, [[x * float(w.real) for x in z] for z, w in zip(sums, roots)], first)
        terms: list[Parts] = [[x * float(-w.imag) for x in z] for z, w in zip(differences, roots)]
        sines = functools.reduce(plus, terms)
        results[k], results[-k] = turned(cosines, sines)
    return results


def _butterfly_pass(z: Parts, twiddles: Array) -> tuple[Parts, None]:
    """Transform the rows that are equally far apart, and store the results next to each other."""
    (n, columns), radix = z[0].shape, twiddles.shape[1] + 1
    strips = _reshape(z, radix, n // radix, 1, columns)
    first, *others = _small_transform([[lax.index_in_dim(x, k, keepdims=False) for x in strips] for k in range(radix)])
    results = [first]
    for k, (x, y) in enumerate(others):
        c, s = (
            lax.reshape(lax.slice(twiddles, (0, k, part), (n // radix, k + 1, part + 1)), (n // radix, 1, 1))
            for part in range(2)
        )
        results.append((x * c - y * s, x * s + y * c))
    return _reshape([lax.concatenate(parts, 1) for parts in zip(*results)], n, columns), None


@functools.lru_cache(maxsize=32)
def _butterfly_tables(n: int, dtype: np.dtype) -> tuple[list[ArrayImpl], ArrayImpl]:
    """For each radix, the twiddle factors of its passes; and the row in which each frequency ends up."""
    primes, tables, done = _prime_factors(n), [], list[int]()
    for radix, count in (4, primes.count(2) // 2), (2, primes.count(2) % 2), (3, primes.count(3)), (5, primes.count(5)):
        passes = []
        for _ in range(count):
            found = math.prod(done)
            roots = roots_of_unity(np.outer(np.arange(n // radix) // found * found, range(1, radix)), n)
            passes.append(np.stack([roots.real, roots.imag], -1))
            done.append(radix)
        tables += [np.array(passes, dtype)] * bool(count)
    rows = np.arange(n, dtype=np.int32).reshape(done).T.reshape(n, 1).copy()
    *twiddles, order = (ArrayImpl(ShapedArray(x.shape, x.dtype), x) for x in (*tables, rows))
    return twiddles, order


def _butterflies(z: Parts) -> Parts:
    """Pease's transform. Every pass moves its rows alike, so all those of one radix are a loop round one kernel."""
    n, columns = z[0].shape
    tables, order = _butterfly_tables(n, z[0].dtype)
    for twiddles in tables:
        z = lax.scan(_butterfly_pass, list(z), twiddles)[0]
    return [lax.gather(x, order, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, columns), mode="clip") for x in z]


def _in_blocks(function: Callable[[Parts], Parts], z: Parts, as_rows: bool) -> Parts:
    """Apply a function of columns to a few at a time, which keeps its work in cache and shares it among threads.

    If the results will be read `as_rows`, they are stored so, since a block is cheaper to transpose than the whole.
    """
    n, columns = z[0].shape
    line = _LINE // z[0].dtype.itemsize
    count = -(-columns // (line * max(1, _BLOCK // (n * _LINE))))
    if is_symbolic(count) or count < 2 or n > _LONGEST_COLUMNS:
        return function(z)
    width = line * -(-columns // (count * line))
    blocks = [moveaxis(lax.reshape(_pad(x, 1, 0, count * width - columns), (n, count, width)), 1, 0) for x in z]

    def step(_: None, block: Parts) -> tuple[None, Parts]:
        return None, [moveaxis(x, 0, int(as_rows)) for x in function(block)]

    results = [moveaxis(x, 1 + as_rows, 0) for x in lax.scan(step, None, blocks)[1]]
    return [_pad(x, 1, 0, columns - count * width) for x in _reshape(results, results[0].shape[0], count * width)]


def _four_steps(z: Parts) -> Parts:
    n, columns = z[0].shape
    second, first = _balanced(n, 2)
    z = _in_blocks(_forward, _reshape(z, first, second * columns), columns == 1)
    z = [moveaxis(x, 1, 0) for x in _reshape(z, first, second, columns)]
    z = _times(z, roots_of_unity(np.outer(range(second), range(first))[..., None], n))
    return _reshape(_in_blocks(_forward, _reshape(z, second, first * columns), False), n, columns)


def _bluestein(z: Parts) -> Parts:
    n = z[0].shape[0]
    size = fast_length(2 * n - 1)
    chirp = roots_of_unity(np.arange(n, dtype=np.int64)[:, None] ** 2, 2 * n)
    kernel = np.concatenate([chirp, np.zeros((size - 2 * n + 1, 1)), chirp[:0:-1]]).conj()
    z = _forward([_pad(x, 0, 0, size - n) for x in _times(z, chirp)])
    z = _backward(_times(z, np.fft.fft(kernel, axis=0) / size))
    return _times([_pad(x, 0, 0, n - size) for x in z], chirp)


def _forward(z: Parts) -> Parts:
    """The transform of each column."""
    n, columns = z[0].shape
    if n == 1:
        return z
    primes = _prime_factors(n)
    if primes[-1] > _LARGEST_PRIME:
        return _bluestein(z)
    if primes[-1] <= 5 and _LANES < n <= _LONGEST_BUTTERFLIES and typical(columns) >= _LANES // 2:
        return _butterflies(z)
    if n <= _LANES or primes == [n] or (n <= _LONGEST_PASSES and typical(columns) >= _LANES):
        return _passes(z)
    return _four_steps(z)


def _backward(z: Parts) -> Parts:
    """The inverse transform, not yet divided by the length. Swapping the parts reverses the direction."""
    return _forward(z[::-1])[::-1]


def _untangle(z: Parts, n: int, scale: float) -> Parts:
    """The butterfly between half the spectrum of a real signal and the spectrum of its even + i * odd samples.

    It gives `(z + m) - i w (z - m)`, times `scale`, for the mirrored conjugate `m` of `z` and a root of unity `w`.
    """
    (x, y), (mirror_x, mirror_y) = z, [lax.rev(part, (0,)) for part in z]
    turned = _times(
        (lax.sub(x, mirror_x), lax.add(y, mirror_y)), -1j * scale * roots_of_unity(np.arange(n // 2 + 1)[:, None], n)
    )
    sums = lax.add(x, mirror_x), lax.sub(y, mirror_y)
    return [lax.add(lax.mul(total, scalar_like(total, scale)), other) for total, other in zip(sums, turned)]


def _real_forward(z: Parts) -> Parts:
    (x,), (n, columns) = z, z[0].shape
    if n % 2:
        return [_pad(part, 0, 0, -(n // 2)) for part in _forward([x, lax.full_like(x, 0)])]
    pairs = lax.reshape(x, (n // 2, 2, columns))
    packed = _forward([lax.index_in_dim(pairs, part, 1, keepdims=False) for part in range(2)])
    return _untangle([lax.concatenate([part, lax.slice_in_dim(part, 0, 1)], 0) for part in packed], n, 0.5)


def _real_backward(z: Parts, n: int) -> Parts:
    # The frequencies that are their own mirror images have no imaginary part.
    x, y = z[0], _pad(_pad(z[1], 0, -1, n % 2 - 1), 0, 1, 1 - n % 2)
    if n % 2:
        mirrors = [lax.rev(lax.slice_in_dim(part, 1, None), (0,)) for part in (x, lax.neg(y))]
        return _backward([lax.concatenate(halves, 0) for halves in zip((x, y), mirrors)])[:1]
    # On conjugates, the inverse butterfly and transform are the forward ones.
    even, odd = _forward([_pad(part, 0, 0, -1) for part in _untangle((x, lax.neg(y)), n, 1)])
    return _reshape([lax.concatenate(_reshape((even, lax.neg(odd)), n // 2, 1, x.shape[1]), 1)], n, x.shape[1])


def _along(function: Callable[[Parts], Parts], z: Parts, axis: int) -> Parts:
    z = [moveaxis(x, axis, 0) for x in z]
    n, *others = z[0].shape
    z = _in_blocks(function, _reshape(z, n, math.prod(others)), axis == len(others))
    return [moveaxis(x, 0, axis) for x in _reshape(z, z[0].shape[0], *others)]


def transform(x: Array, out: ShapedArray, lengths: Shape, inverse: bool) -> Array:
    """The transform over the last axes that takes `x` to an array of type `out`, either of which may be real."""
    if not x.size:
        return lax.full(out.shape, 0, out.dtype)
    steps = dict.fromkeys(range(x.ndim - len(lengths), x.ndim), _backward if inverse else _forward)
    if x.aval.kind == "f":
        steps[x.ndim - 1] = _real_forward
    if out.kind == "f":
        steps[x.ndim - 1] = functools.partial(_real_backward, n=lengths[-1])
    z: Parts = [x] if x.aval.kind == "f" else [lax.real(x), lax.imag(x)]
    for axis in sorted(steps, reverse=not inverse):
        z = _along(steps[axis], z, axis)
    if inverse:
        z = [lax.mul(part, scalar_like(part, 1 / math.prod(lengths))) for part in z]
    return lax.complex(*z) if out.kind == "c" else z[0]
