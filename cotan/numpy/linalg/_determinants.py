"""Determinants."""

from typing import NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax.linalg._determinant import det_p, signed_log, slogdet_p
from cotan.lax.linalg._matrix import (
    diagonal,
    where,
)
from cotan.lax.linalg._qr import geqrf_p
from cotan.numpy.linalg._inverses import square_matrix


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _slogdet_by_qr(a: Array) -> tuple[Array, Array]:
    packed, taus = geqrf_p.bind(lax.stop_gradient(a))
    # A reflector's determinant is -tau / conj(tau), unless it is the identity.
    turns = where(taus == 0, 1, -taus / where(taus == 0, 1, jnp.conj(taus)))
    sign, _ = signed_log(diagonal(packed), jnp.prod(turns, -1))
    return sign, signed_log(diagonal(lax.linalg.qr(a)[1]), sign)[1]


def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The sign of the determinant and the log of its size, found by the factorisation `"lu"` or `"qr"`."""
    if method not in (None, "lu", "qr"):
        raise ValueError(with_user_line(f"Unknown slogdet method {method!r}. Use 'lu' or 'qr'."))
    a = square_matrix("slogdet", a)
    return SlogdetResult(*(_slogdet_by_qr(a) if method == "qr" else slogdet_p.bind(a)))


def det(a: ArrayLike) -> Array:
    """The determinant of a square matrix. It can be differentiated even where it is zero."""
    return det_p.bind(square_matrix("det", a))
