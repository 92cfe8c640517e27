"""A frozen weight plus a product of two thin factors."""

import abc
import dataclasses
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit.implicit import ImplicitArray, aux_field, materialize_nested


class LowRankSum(ImplicitArray):
    """`w + scale * sum(left * right, -1)`. Each factor has `w`'s axes, some of them with size 1, and then the rank."""

    w: Any
    alpha: float

    @abc.abstractmethod
    def _factors(self) -> tuple[Any, Any]:
        """`left` and `right`."""

    def _inferred_type(self) -> Any:
        return self.w

    def _scale(self, rank: int) -> float:
        return self.alpha / max(rank, 1)

    def _rebuilt(self, w: Any, left: Any, right: Any) -> "LowRankSum":
        """A sum with this one's `alpha`: a `LoraWeight`, if the factors split the last two axes between them."""
        for b, a in (left, right), (right, left):
            if w.ndim >= 2 and b.shape[-3:-1] == (w.shape[-2], 1) and a.shape[-3:-1] == (1, w.shape[-1]):
                return LoraWeight(w, jnp.swapaxes(a[..., 0, :, :], -1, -2), b[..., 0, :], self.alpha)
        return Factored(w, left, right, self.alpha)


@dataclasses.dataclass(eq=False)
class Factored(LowRankSum):
    """What a view of a `LoraWeight` is, once its axes no longer end with the rows and the columns."""

    w: Any
    left: Any
    right: Any
    alpha: float = aux_field()

    def _factors(self) -> tuple[Any, Any]:
        return self.left, self.right

    def materialize(self) -> Any:
        update = jnp.einsum("...r,...r->...", self.left, self.right)
        return _added(self.w, self._scale(self.left.shape[-1]) * update)


@dataclasses.dataclass(eq=False)
class LoraWeight(LowRankSum):
    """`w + (alpha / r) * b @ a`, for `w[..., m, n]`, `a[..., r, n]` and `b[..., m, r]`. `w` has no gradient.

    Products, convolutions, gathers of rows, transposes, slices and casts use the three parts and never form the sum.
    """

    w: Any
    a: Any
    b: Any
    alpha: float = aux_field(default=1.0)

    def __post_init__(self) -> None:
        self._check_shapes()

    def _check_shapes(self) -> None:
        w, a, b = self.w.shape, self.a.shape, self.b.shape
        fits = min(len(a), len(b)) >= 2 and max(len(a), len(b)) <= len(w) and w[-2:] == (b[-2], a[-1])
        leading = [pair for shape in (a, b) for pair in zip(shape[-3::-1], w[-3::-1])]
        if not fits or a[-2] != b[-1] or any(size not in (1, wanted) for size, wanted in leading):
            raise ValueError(
                with_user_line(
                    f"A LoraWeight needs w[..., m, n], a[..., r, n] and b[..., m, r], but got w{list(w)}, "
                    f"a{list(a)} and b{list(b)}."
                )
            )

    def _factors(self) -> tuple[Any, Any]:
        self._check_shapes()
        a, b = (lax.broadcast_to_rank(x, self.ndim) for x in (self.a, self.b))
        return b[..., None, :], jnp.swapaxes(a, -1, -2)[..., None, :, :]

    def materialize(self) -> Any:
        return _added(self.w, self._scale(self.b.shape[-1]) * jnp.matmul(self.b, self.a))


def _added(w: Any, update: Any) -> Any:
    return (lax.stop_gradient(materialize_nested(w)) + update).astype(w.dtype)
