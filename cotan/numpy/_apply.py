"""Applying functions along axes, and choosing among values or functions by conditions."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan._transforms.vmap import vmap
from cotan.numpy._promotion import as_array, broadcast_together, promote_dtypes

__all__ = ["apply_along_axis", "apply_over_axes", "piecewise", "select"]


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any) -> Array:
    """Apply a function to each vector along `axis`. The axes of its result take the place of that one."""
    arr = as_array("apply_along_axis", arr)
    axis = canonicalize_axis(axis, arr.ndim)

    def on_vector(vector: Array) -> Any:
        return func1d(vector, *args, **kwargs)

    function = on_vector
    for position in range(1, arr.ndim - axis):
        function = vmap(function, in_axes=position, out_axes=-1)
    for _ in range(axis):
        function = vmap(function)
    return function(arr)


def apply_over_axes(func: Callable[[Any, int], Any], a: ArrayLike, axes: Sequence[int]) -> Array:
    """Call `func(a, axis=axis)` for each axis in turn, putting that axis back if the function drops it."""
    a = as_array("apply_over_axes", a)
    for axis in axes:
        result = func(a, axis=axis)  # type: ignore[call-arg]
        if a.ndim - result.ndim not in (0, 1):
            raise ValueError(with_user_line(f"The function may drop one axis, but made {result.shape} of {a.shape}."))
        a = result if result.ndim == a.ndim else jnp.expand_dims(result, axis)
    return a


def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    """For each element, the choice whose condition is the first to hold, or else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        counts = f"{len(condlist)} and {len(choicelist)}"
        raise ValueError(with_user_line(f"select needs as many conditions as choices, and at least one; got {counts}."))
    result, *choices = promote_dtypes(default, *choicelist, name="select")
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = jnp.where(condition, choice, result)
    return result


def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """For each element, the function or constant whose condition is the last to hold.

    One more entry in `funclist` serves where none holds; without it the result there is zero. Functions see scalars.
    """
    x = as_array("piecewise", x)
    conditions = jnp.array(condlist, dtype=bool, ndmin=1)
    count = len(conditions)
    if len(funclist) not in (count, count + 1):
        message = (
            f"with {count} condition(s), either {count} or {count + 1} functions are expected; got {len(funclist)}"
        )
        raise ValueError(with_user_line(message))
    which = jnp.full(x.shape, count)
    for position, condition in enumerate(conditions):
        which = jnp.where(condition, position, which)

    def branch(piece: Any) -> Callable[[Array], Array]:
        return lambda v: jnp.asarray(piece(v, *args, **kw) if callable(piece) else piece).astype(x.dtype)

    # Unlike `where`, a switch keeps a piece that is undefined elsewhere out of the derivative there.
    branches = [branch(piece) for piece in [*funclist, 0][: count + 1]]
    return jnp.vectorize(lambda index, v: lax.switch(index, branches, v))(*broadcast_together("piecewise", which, x))
