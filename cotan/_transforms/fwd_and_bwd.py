"""The two passes of reverse mode as separate functions."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._transforms.autodiff import as_argnums, function_of, vjp
from cotan._transforms.boundary import check_callable
from cotan._transforms.jit import jit


def fwd_and_bwd(
    fun: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool = False, jitted: bool = True
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`forward(*args)`, giving (result, residuals[, aux]), and `backward(residuals, cotangent)`. Each compiles once."""
    check_callable(fun)
    positions = as_argnums(argnums)

    def forward(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = function_of(fun, positions, args, kwargs)
        return vjp(partial, *chosen, has_aux=has_aux)

    def backward(residuals: Any, cotangent: Any) -> Any:
        return residuals(cotangent)[0] if isinstance(positions, int) else residuals(cotangent)

    return (jit(forward), jit(backward)) if jitted else (forward, backward)
