"""Steps whose results are compared but never used again: inexact functions, and special values.

Their operands are computed exactly from a program's whole numbers, so both sides of a comparison have the same ones and
a rounding error cannot grow.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import random_programs
from random_programs import kind

import cotan
import cotan.ad_checkpoint
import cotan.experimental.checkify
import cotan.experimental.sparse.linalg
import cotan.numpy as jnp
import cotan.scipy.linalg
import cotan.scipy.stats._tails
from cotan import lax
from cotan._core import narrow_types
from cotan.lax._formula import PRIMITIVES  # noqa: F401  (the tables use it)
from fuzz import rarities, tables  # noqa: F401

_STANDARD = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
DTYPES = {name: np.dtype(name).kind for name in _STANDARD.split()} | narrow_types.KINDS
_canonical, _finfo, _iinfo = cotan.dtypes.canonicalize_dtype, jnp.finfo, jnp.iinfo


@functools.cache
def special_values(name, subnormal):
    """The values of a dtype that are most likely to go wrong."""
    dtype, letter = np.dtype(name), DTYPES[name]
    if letter == "b":
        return np.array([False, True])
    if letter in "iu":
        low, high = int(_iinfo(dtype).min), int(_iinfo(dtype).max)
        bits = (high - low).bit_length()
        near = [n + d for n in (low, high, 0, high // 2, bits, 2**24, 2**31, 2**53) for d in (-1, 0, 1)]
        return np.array([n for n in (*near, 2, 3, -7, high // 3) if low <= n <= high], object).astype(dtype)
    if letter == "c":
        parts = special_values(f"float{4 * dtype.itemsize}", subnormal)
        return np.stack([parts, np.roll(parts, 5)], 1).view(dtype)[:, 0]
    info = _finfo(dtype)
    sizes = [0, 0.5, 1, 1.5, 2.5, 3, 0.1, 1 + float(info.eps), 127.5, 256, 65520, 2**31, 2**32, 2**63, 2**64, np.inf]
    sizes += [float(info.max), float(info.smallest_normal), float(info.smallest_subnormal) if subnormal else 7]
    with np.errstate(all="ignore"):
        values = np.array([*sizes, *(-float(x) for x in sizes), np.nan], float).astype(dtype)
        wide = np.abs(values.astype(float))
    return values[subnormal | ~((wide > 0) & (wide < max(float(info.smallest_normal), 2.0**-126)))]


class Operands:
    """Makes the operand that each name in a table stands for."""

    def __init__(self, p, shape, dtype, special, portable):
        self.p, self.shape, self.dtype, self.special, self.portable = p, shape, np.dtype(dtype), special, portable
        sides = [1, 2, 3, 4, 5, 9, 17, 40] if p.limit > 1000 else [1, 2, 3, 4]
        self.matrix = (*p.rng.choice([(), (), (1,), (3,), (2, 2)]), *[p.rng.choice(sides)] * 2)
        self.columns = p.rng.choice(sides)

    def _counts(self, shape, bound):
        rng, ramp = self.p.rng, jnp.arange(math.prod(shape), dtype="int32").reshape(shape) % 997
        return (
            self.p.shaped(shape, "int32") * 101 + ramp * (ramp + rng.randrange(1, 999)) + rng.randrange(999)
        ) % bound

    def _between(self, low, high, shape):
        real = self.dtype if self.dtype.kind != "c" else _finfo(self.dtype).dtype
        part = lambda: ((2 * self._counts(shape, int((high - low) * 128)) + 1).astype("float32") / 256 + low).astype(
            real
        )
        return part() if self.dtype.kind != "c" else lax.complex(part(), part())

    def _special(self, shape, dtype):
        table = special_values(dtype.name, not self.portable)
        return jnp.asarray(table)[self._counts(shape, table.shape[0])]

    def __call__(self, name):
        n, ranges = self.matrix[-1], {"u": (0.25, 3.25), "v": (0.25, 3.25), "w": (0.25, 3.25), "t": (0, 1)}
        if name == "i":
            dtype = _canonical(
                self.p.rng.choice(["int32", "int16"] if self.portable else ["int32", "int8", "int64", "uint32"])
            )
            return self._special((self.columns,), dtype)
        if name == "n":
            return (self._counts(self.shape, 4) + 1).astype(self.dtype)
        if name in "as":
            a = self._between(-1, 1, self.matrix)
            a = a + jnp.conj(jnp.swapaxes(a, -1, -2)) if name == "s" else a
            # Heavy and distinct entries on the diagonal keep every factorisation well conditioned.
            return a + np.diag(2 * n + 4 * np.arange(n) + 2).astype(self.dtype)
        if name == "m":
            return jnp.floor(self._between(0, 1.5, (n, self.columns))) * self._between(-3, 3, (n, self.columns))
        if name == "q":
            return self._between(-1, 1, (1, 129 + 7 * n, 2, self.columns))
        if name == "b":
            return self._between(-3, 3, (*self.matrix[:-1], self.columns))
        return (
            self._special(self.shape, self.dtype)
            if self.special
            else self._between(*ranges.get(name, (-3, 3)), self.shape)
        )


def _leaves(result):
    return [y for part in result for y in _leaves(part)] if isinstance(result, list | tuple) else [result]


def _mapped(rng, function, draw):
    others, at = draw(), rng.randrange(9)
    axes = [
        rng.randint(0, y.ndim) if n == at % len(others) or rng.random() < 0.6 else None for n, y in enumerate(others)
    ]
    stacks = lambda args: [x if n is None else jnp.stack([x, y], n) for x, y, n in zip(args, others, axes)]
    return lambda *args: cotan.vmap(function, axes)(*stacks(args))


def _looped(rng, function, draw):
    others = draw()
    return lambda *args: lax.map(lambda xs: function(*xs), [jnp.stack([x, y]) for x, y in zip(args, others)])


def _called(rng, function, draw):
    return rng.choice([cotan.jit, cotan.checkpoint])(function)


def _inexact(function):
    return lambda *args: [y for y in function(*args) if kind(y) in "fc"]


def _forward(rng, function, draw):
    tangents = draw()
    return lambda *args: _leaves(cotan.jvp(_inexact(function), args, tuple(tangents)))


def _backward(rng, function, draw):
    def pulled(*args):
        ys, pull_back = cotan.vjp(_inexact(function), *args)
        return [*ys, *pull_back(ys)]

    return pulled


class Probe(NamedTuple):
    """An expression from `tables`, as a step. It adds its results to `p.observed`."""

    text: str
    group: tables.Group

    def _dtype(self, rng):
        names = self.group.dtypes.split()
        if names[0] not in DTYPES:
            names = [name for name, letter in DTYPES.items() if letter in self.group.dtypes]
            names = rng.choice([names, [name for name in names if name not in narrow_types.KINDS]])
        return _canonical(rng.choice(names))

    def __call__(self, p, rng, x):
        group, code, dtype = self.group, compile(self.text, "<probe>", "eval"), self._dtype(rng)
        shape = [max(n, 1) for n in x.shape]
        while math.prod(shape) > group.most:
            shape[shape.index(max(shape))] = max(shape) // 2
        operands = Operands(p, tuple(shape), dtype, group.special, p.portable)
        names = [name for name in code.co_names if len(name) == 1 and name.islower()]
        given = {"axis": p.axis(x), "other": _canonical(rng.choice(list(DTYPES))), "flag": rng.random() < 0.5}
        given |= {"sparse": cotan.experimental.sparse} if "sparse" in code.co_names else {}
        draw = lambda: [operands(name) for name in names]
        function = lambda *args: _leaves(eval(code, globals() | given | dict(zip(names, args))))
        derivatives = [_forward, _backward] * (group.smooth and dtype.itemsize >= 4)
        choices = [_mapped, _looped, _called, *derivatives] if group.transforms else []
        chosen = rng.sample(choices, min(rng.choice([0, 0, 1, 1, 2]), p.longest - 1, len(choices)))
        for transformation in chosen:
            function = transformation(rng, function, draw)
        comparison = "norm" if set(chosen) & set(derivatives) else group.comparison
        for y in function(*draw()):
            if comparison != "norm" and y.ndim and rng.random() < 0.3:
                y = rng.choice([random_programs.transpose, random_programs.reshape, random_programs.strided])(p, rng, y)
            p.observed.setdefault(comparison, []).append(y)
        return []


PROBES = {f"{name}: {text}": Probe(text, group) for name, group in tables.GROUPS.items() for text in group.expressions}
