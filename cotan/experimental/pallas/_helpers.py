"""Small functions that kernels use."""

import functools
import math
import numbers
import string
from collections.abc import Callable, Sequence
from typing import Any

from cotan import debug, lax
from cotan import numpy as jnp
from cotan._core import errors
from cotan._core.array import Array
from cotan._core.config import Option
from cotan._core.source import with_user_line
from cotan._core.tree import tree_map
from cotan.lax._checks import raise_if

enable_debug_checks = Option("jax_pallas_enable_debug_checks", False, "Make `debug_check` check.", traced=True)


def when(condition: Any, /) -> Callable[[Callable[[], None]], None]:
    """A decorator that runs its function at once, if `condition` holds. The condition may be traced."""

    def run(f: Callable[[], None]) -> None:
        if not isinstance(condition, bool):
            lax.cond(condition, f, lambda: None)
        elif condition:
            f()

    return run


def loop(
    lower: Any, upper: Any, *, init_carry: Any = None, step: Any = 1, unroll: int | bool | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that runs `f(i)` for `i` in `range(lower, upper, step)`, any of which may be traced.

    With `init_carry` it runs `carry = f(i, carry)`, and the function's name is bound to the last carry.
    """
    if isinstance(step, numbers.Integral) and not step:
        raise ValueError(with_user_line("The step of a loop must not be zero."))

    def run(f: Callable[..., Any]) -> Any:
        def body(n: Any, carry: Any) -> Any:
            return f(lower + n * step) if init_carry is None else f(lower + n * step, carry)

        return lax.fori_loop(0, cdiv(upper - lower, step), body, init_carry, unroll=unroll)

    return run


def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up."""
    return a // b + (a % b != 0)


def align_to(a: Any, alignment: Any) -> Any:
    """The least multiple of `alignment` that is at least `a`."""
    return cdiv(a, alignment) * alignment


def next_power_of_2(x: int) -> int:
    """The least power of 2 that is at least `x`."""
    if x < 0:
        raise ValueError(with_user_line(f"next_power_of_2 needs a number that is not negative, but got {x}."))
    return 1 << max(int(x) - 1, 0).bit_length()


def strides_from_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a row-major array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def multiple_of(x: Any, values: Any) -> Any:
    """`x`. The promise that it is a multiple of `values` is not relied on, so a false one does no harm."""
    return x


def broadcast_to(a: Any, shape: Sequence[int]) -> Array:
    """`a`, repeated to fill `shape`."""
    return jnp.broadcast_to(a, shape)


def reciprocal(x: Any, *, approx: bool = False, full_range: bool = True) -> Array:
    """`1 / x`, always at full precision."""
    return jnp.reciprocal(x)


def dot(
    a: Any, b: Any, trans_a: bool = False, trans_b: bool = False, allow_tf32: bool | None = None, precision: Any = None
) -> Array:
    """The product of two matrices, each perhaps transposed, summed in 32 bits or more."""
    if jnp.ndim(a) != 2 or jnp.ndim(b) != 2:
        raise ValueError(with_user_line(f"dot needs two matrices, but got shapes {jnp.shape(a)} and {jnp.shape(b)}."))
    if allow_tf32 is not None:
        if precision is not None:
            raise ValueError(with_user_line("Give dot either `allow_tf32` or `precision`, but not both."))
        precision = lax.Precision.HIGH if allow_tf32 else lax.Precision.HIGHEST
    dtype = jnp.result_type(a, b)
    if dtype.itemsize < 4:
        dtype = jnp.dtype("float32" if jnp.issubdtype(dtype, jnp.floating) else "int32")
    return lax.dot_general(a, b, (((0 if trans_a else 1,), (1 if trans_b else 0,)), ((), ())), precision, dtype)


def empty_like(x: Any) -> Any:
    """A pytree of arrays with the shapes and dtypes of those in `x`, and no particular values."""
    return tree_map(lambda leaf: lax.empty(leaf.shape, leaf.dtype), x)


def debug_print(fmt: str, *args: Any) -> None:
    """Print from a kernel, whose steps then run in order. If `fmt` has no fields, the values follow it."""
    has_fields = any(field is not None for _, field, _, _ in string.Formatter().parse(fmt))
    debug.print(fmt if has_fields else fmt + " {}" * len(args), *args)


def debug_check(condition: Any, message: str) -> None:
    """Under `enable_debug_checks`, raise an error with this message if `condition` is false when the kernel runs."""
    if enable_debug_checks.value:
        raise_if(jnp.logical_not(condition), functools.partial(errors.JaxRuntimeError, with_user_line(message)))
