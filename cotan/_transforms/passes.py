"""The two passes of reverse mode as separate functions."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._transforms.autodiff import vjp
from cotan._transforms.jit import jit


def fwd_and_bwd(
    fun: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool = False, jitted: bool = True
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`forward(*args)`, giving (result, residuals[, aux]), and `backward(residuals, cotangent)`. Each compiles once."""
    single = not isinstance(argnums, Sequence)
    chosen = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)

    def forward(*args: Any, **kwargs: Any) -> Any:
        def of_chosen(*values: Any) -> Any:
            full = list(args)
            for position, value in zip(chosen, values):
                full[position] = value
            return fun(*full, **kwargs)

        return vjp(of_chosen, *[args[position] for position in chosen], has_aux=has_aux)

    def backward(residuals: Any, cotangent: Any) -> Any:
        return residuals(cotangent)[0] if single else residuals(cotangent)

    return (jit(forward), jit(backward)) if jitted else (forward, backward)
