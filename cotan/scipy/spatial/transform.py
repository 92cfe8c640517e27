"""Rotations in three dimensions."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cotan import numpy as jnp
from cotan import random
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.numpy._promotion import broadcast_together, promote_dtypes_inexact, to_inexact_array
from cotan.tree_util import GetAttrKey, register_pytree_with_keys

__all__ = ["Rotation", "Slerp"]


def _ending_in(name: str, x: ArrayLike, *shape: int) -> Array:
    x = to_inexact_array(name, x)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(with_user_line(f"{name} needs a shape that ends in {shape}, got {x.shape}."))
    return x


def _squares(x: Array) -> Array:
    return jnp.sum(x * x, -1, keepdims=True)


def _unit(x: Array) -> Array:
    return x / jnp.sqrt(_squares(x))


def _compose(p: Array, q: Array) -> Array:
    """The product of quaternions, whose scalar parts are last."""
    p, q = broadcast_together("Rotation", p, q)
    (u, s), (v, t) = jnp.split(p, [3], -1), jnp.split(q, [3], -1)
    return jnp.concatenate([s * v + t * u + jnp.cross(u, v), s * t - jnp.sum(u * v, -1, keepdims=True)], -1)


def _euler_axes(seq: str, shortest: int) -> list[int]:
    if not shortest <= len(seq) <= 3 or not re.fullmatch("[xyz]+|[XYZ]+", seq) or re.search(r"(.)\1", seq):
        raise ValueError(
            with_user_line(
                f"Expected {'3' if shortest == 3 else 'up to 3'} axes, all from 'xyz' (fixed) or all from 'XYZ' "
                f"(moving), with neighbours that differ, got {seq!r}."
            )
        )
    return ["xyz".index(letter) for letter in seq.lower()]


class Rotation:
    """One rotation or an array of them, held as unit quaternions `(x, y, z, w)`. Instances are pytrees."""

    def __init__(self, quat: Array) -> None:
        self.quat = quat

    @classmethod
    def from_quat(cls, quat: ArrayLike) -> "Rotation":
        """From quaternions with the scalar part last, which need not have unit length."""
        return cls(_unit(_ending_in("from_quat", quat, 4)))

    @classmethod
    def from_rotvec(cls, rotvec: ArrayLike, degrees: bool = False) -> "Rotation":
        """From vectors along the axis whose length is the angle."""
        vector = _ending_in("from_rotvec", rotvec, 3)
        vector = jnp.deg2rad(vector) if degrees else vector
        square = _squares(vector)
        # Series stand in near zero, where the angle has no derivative.
        small = square < 1e-6
        angle = jnp.sqrt(jnp.where(small, 1, square))
        scale = jnp.where(small, 1 / 2 - square / 48 + square**2 / 3840, jnp.sin(angle / 2) / angle)
        scalar = jnp.where(small, 1 - square / 8 + square**2 / 384, jnp.cos(angle / 2))
        return cls(jnp.concatenate([scale * vector, scalar], -1))

    @classmethod
    def from_mrp(cls, mrp: ArrayLike) -> "Rotation":
        """From modified Rodrigues parameters: vectors along the axis of length `tan(angle / 4)`."""
        vector = _ending_in("from_mrp", mrp, 3)
        return cls(jnp.concatenate([2 * vector, 1 - _squares(vector)], -1) / (1 + _squares(vector)))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> "Rotation":
        """From rotation matrices."""
        m = _ending_in("from_matrix", matrix, 3, 3)
        trace = jnp.linalg.trace(m)[..., None]
        axial = jnp.stack([m[..., 2, 1] - m[..., 1, 2], m[..., 0, 2] - m[..., 2, 0], m[..., 1, 0] - m[..., 0, 1]], -1)
        # This is 4 * outer(q, q). Any row gives q, and that with the largest diagonal entry does so best.
        vector_part = m + m.mT + (1 - trace[..., None]) * jnp.broadcast_to(jnp.eye(3, dtype=m.dtype), m.shape)
        last_row = jnp.concatenate([axial, 1 + trace], -1)
        products = jnp.concatenate([jnp.concatenate([vector_part, axial[..., None]], -1), last_row[..., None, :]], -2)
        best = jnp.argmax(jnp.linalg.diagonal(products), -1)
        return cls(_unit(jnp.take_along_axis(products, best[..., None, None], -2)[..., 0, :]))

    @classmethod
    def from_euler(cls, seq: str, angles: ArrayLike, degrees: bool = False) -> "Rotation":
        """From turns about up to three axes, which are fixed if `seq` is in lower case, and otherwise turn too."""
        axes = _euler_axes(seq, 1)
        angles = _ending_in("from_euler", jnp.atleast_1d(jnp.asarray(angles)), len(axes))
        halves = jnp.unstack((jnp.deg2rad(angles) if degrees else angles) / 2, axis=-1)
        turns = [
            jnp.stack([*[jnp.sin(half) if k == axis else jnp.zeros_like(half) for k in range(3)], jnp.cos(half)], -1)
            for axis, half in zip(axes, halves)
        ]
        return cls(functools.reduce(_compose, turns[::-1] if seq.islower() else turns))

    @classmethod
    def identity(cls, num: int | None = None, dtype: DTypeLike = float) -> "Rotation":
        """The rotation that does nothing, or `num` of them."""
        return cls(jnp.zeros((4,) if num is None else (num, 4), dtype).at[..., 3].set(1))

    @classmethod
    def random(cls, random_key: Array, num: int | None = None) -> "Rotation":
        """A uniformly distributed rotation, or `num` of them."""
        return cls(_unit(random.normal(random_key, (4,) if num is None else (num, 4))))

    @classmethod
    def concatenate(cls, rotations: Sequence["Rotation"]) -> "Rotation":
        """Several rotations, or arrays of them, as one array."""
        return cls(jnp.concatenate([jnp.atleast_2d(rotation.quat) for rotation in rotations]))

    @property
    def single(self) -> bool:
        """Whether this is one rotation, and not an array of them."""
        return self.quat.ndim == 1

    def __len__(self) -> int:
        if self.single:
            raise TypeError("Single rotation has no len().")
        return len(self.quat)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, indexer: Any) -> "Rotation":
        if self.single:
            raise TypeError("Single rotation is not subscriptable.")
        return Rotation(self.quat[indexer])

    def __iter__(self) -> Iterator["Rotation"]:
        return (self[k] for k in range(len(self)))

    def __mul__(self, other: "Rotation") -> "Rotation":
        return Rotation(_unit(_compose(self.quat, other.quat)))

    def __repr__(self) -> str:
        return f"Rotation(quat={self.quat!r})"

    def as_quat(self, canonical: bool = False, scalar_first: bool = False) -> Array:
        """Unit quaternions. Of `q` and `-q`, the `canonical` one has the first nonzero of w, x, y and z positive."""
        quat = self.quat
        if canonical:
            x, y, z, w = jnp.split(quat, 4, -1)
            leading = jnp.where(w != 0, w, jnp.where(x != 0, x, jnp.where(y != 0, y, z)))
            quat = jnp.where(leading < 0, -quat, quat)
        return jnp.roll(quat, 1, -1) if scalar_first else quat

    def _short_way(self) -> list[Array]:
        """The vector and scalar parts, for an angle of at most half a turn."""
        return jnp.split(jnp.where(self.quat[..., 3:] < 0, -self.quat, self.quat), [3], -1)

    def as_rotvec(self, degrees: bool = False) -> Array:
        """Vectors along the axis whose length is the angle."""
        vector, scalar = self._short_way()
        square = _squares(vector)
        small = square < 1e-6
        sine = jnp.sqrt(jnp.where(small, 1, square))
        vector *= jnp.where(small, 2 + square / 3 + 3 * square**2 / 20, 2 * jnp.arctan2(sine, scalar) / sine)
        return jnp.rad2deg(vector) if degrees else vector

    def as_mrp(self) -> Array:
        """Modified Rodrigues parameters, of length at most one."""
        vector, scalar = self._short_way()
        return vector / (1 + scalar)

    def as_matrix(self) -> Array:
        """Rotation matrices."""
        x, y, z, w = jnp.unstack(self.quat, axis=-1)
        common = w * w - x * x - y * y - z * z
        rows = [
            [common + 2 * x * x, 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), common + 2 * y * y, 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), common + 2 * z * z],
        ]
        return jnp.stack([jnp.stack(row, -1) for row in rows], -2)

    def as_euler(self, seq: str, degrees: bool = False) -> Array:
        """The three angles for `from_euler`. In gimbal lock the third is zero."""
        # Bernardes and Viollet (2022). Turns about moving axes are those about fixed ones in reverse order.
        order = 1 if seq.islower() else -1
        i, j, k = _euler_axes(seq, 3)[::order]
        handed = 1 if (j - i) % 3 == 1 else -1
        parts = jnp.unstack(self.quat, axis=-1)
        a, b, c, d = parts[3], parts[i], parts[j], handed * parts[3 - i - j]
        if i != k:  # A quarter turn about the middle axis makes the outer two the same.
            a, b, c, d = a - c, b + d, c + a, d - b
        middle = 2 * jnp.arctan2(jnp.hypot(c, d), jnp.hypot(a, b))
        half_sum, half_difference = jnp.arctan2(b, a), jnp.arctan2(d, c)
        tolerance = max(1e-7, 4 * float(jnp.finfo(middle.dtype).eps))
        half_difference = jnp.where(middle <= tolerance, -order * half_sum, half_difference)
        half_sum = jnp.where(middle >= math.pi - tolerance, -order * half_difference, half_sum)
        first, last = half_sum - half_difference, half_sum + half_difference
        if i != k:
            middle, last = middle - math.pi / 2, handed * last
        angles = jnp.stack([first, middle, last][::order], -1)
        angles = jnp.where(jnp.abs(angles) > math.pi, angles - 2 * math.pi * jnp.sign(angles), angles)
        return jnp.rad2deg(angles) if degrees else angles

    def apply(self, vectors: ArrayLike, inverse: bool = False) -> Array:
        """Rotate vectors, which broadcast against the rotations."""
        matrix, vectors = promote_dtypes_inexact(self.as_matrix(), _ending_in("apply", vectors, 3))
        matrix, rows = broadcast_together("apply", matrix.mT if inverse else matrix, vectors[..., None, :])
        return jnp.sum(matrix * rows, -1)

    def inv(self) -> "Rotation":
        """The rotation that undoes this one."""
        return Rotation(jnp.concatenate([-self.quat[..., :3], self.quat[..., 3:]], -1))

    def magnitude(self) -> Array:
        """The angle, between zero and pi."""
        return 2 * jnp.arctan2(jnp.linalg.norm(self.quat[..., :3], axis=-1), jnp.abs(self.quat[..., 3]))

    def mean(self, weights: ArrayLike | None = None) -> "Rotation":
        """The rotation whose matrix has the least weighted squared distance from these."""
        quat = jnp.atleast_2d(self.quat)
        weights = jnp.ones(len(quat), quat.dtype) if weights is None else jnp.asarray(weights, quat.dtype)
        if weights.shape != quat.shape[:-1]:
            raise ValueError(
                with_user_line(f"mean needs a weight for each of {len(quat)} rotations, got shape {weights.shape}.")
            )
        return Rotation(jnp.linalg.eigh((weights[:, None] * quat).T @ quat).eigenvectors[:, -1])


register_pytree_with_keys(
    Rotation, lambda r: (((GetAttrKey("quat"), r.quat),), None), lambda _, leaves: Rotation(*leaves)
)


class Slerp(NamedTuple):
    """Interpolation between rotations at constant angular velocity. Make one with `Slerp.init`."""

    times: Array
    timedelta: Array
    rotations: Rotation
    rotvecs: Array

    @classmethod
    def init(cls, times: ArrayLike, rotations: Rotation) -> "Slerp":
        """The interpolator through `rotations` at the ascending `times`."""
        if not isinstance(rotations, Rotation):
            raise TypeError(with_user_line(f"rotations must be a Rotation, got {type(rotations)}."))
        times = jnp.asarray(times, rotations.quat.dtype)
        count = 1 if rotations.single else len(rotations)
        if times.ndim != 1 or not 2 <= times.size == count:
            raise ValueError(
                with_user_line(f"Slerp needs a time for each of two or more rotations, got {times.size} for {count}.")
            )
        return cls(times, jnp.diff(times), rotations[:-1], (rotations[:-1].inv() * rotations[1:]).as_rotvec())

    def __call__(self, times: ArrayLike) -> Rotation:
        """The rotation at one time, or at each of a vector of times."""
        times = jnp.asarray(times, self.times.dtype)
        if times.ndim > 1:
            raise ValueError(with_user_line(f"Slerp takes one time or a vector of them, got shape {times.shape}."))
        span = jnp.clip(jnp.searchsorted(self.times, times) - 1, 0, len(self.timedelta) - 1)
        fraction = (times - self.times[span]) / self.timedelta[span]
        return self.rotations[span] * Rotation.from_rotvec(self.rotvecs[span] * fraction[..., None])
