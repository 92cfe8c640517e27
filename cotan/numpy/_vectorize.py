"""`vectorize`, which broadcasts a function of scalars, vectors or matrices over leading axes."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import Shape
from cotan._transforms.vmap import vmap
from cotan.lax._shapes import common_shape
from cotan.numpy._promotion import check_rank_promotion

__all__ = ["vectorize"]

Core: TypeAlias = tuple[str, ...]  # the names of the trailing axes that one call sees

_OPERAND = r"\((\w+(,\w+)*)?\)"
_SIGNATURE = f"{_OPERAND}(,{_OPERAND})*->{_OPERAND}(,{_OPERAND})*"


def _parse(signature: str) -> list[list[Core]]:
    text = "".join(signature.split())
    if not re.fullmatch(_SIGNATURE, text):
        raise ValueError(with_user_line(f"not a valid gufunc signature: {signature}. One looks like '(m,n),(n)->(m)'."))
    return [[tuple(re.findall(r"\w+", names)) for names in side.split("),")] for side in text.split("->")]


def _leading_shape(shape: Shape, core: Core, sizes: dict[str, int]) -> Shape:
    """What is left of a shape without its core axes, whose sizes are checked against `sizes` and entered there."""
    lead = len(shape) - len(core)
    if lead < 0:
        raise ValueError(with_user_line(f"Shape {shape} does not have enough dimensions for core dimensions {core}."))
    for name, size in zip(core, shape[lead:]):
        if sizes.setdefault(name, size) != size:
            raise ValueError(with_user_line(f"inconsistent size for core dimension {name!r}: {size} vs {sizes[name]}"))
    return shape[:lead]


def _check_outputs(result: Any, cores: Sequence[Core], sizes: dict[str, int]) -> None:
    outputs = result if isinstance(result, tuple) else (result,)
    if len(outputs) != len(cores):
        raise TypeError(with_user_line(f"The signature has {len(cores)} outputs, but {len(outputs)} were returned."))
    for output, core in zip(outputs, cores):
        if _leading_shape(jnp.shape(output), core, sizes):
            raise ValueError(with_user_line(f"output shape {jnp.shape(output)} does not match core dimensions {core}."))


def _broadcast_call(function: Callable[..., Any], arrays: list[Array], leads: list[Shape]) -> Any:
    """Map `function` over the leading axes. An array is not copied along an axis that it lacks."""
    shape = common_shape(*leads)
    padded = [(1,) * (len(shape) - len(lead)) + lead for lead in leads]
    for axis in reversed(range(len(shape))):
        function = vmap(function, tuple(0 if lead[axis] == shape[axis] else None for lead in padded))
    mapped = [tuple(size for size, full in zip(lead, shape) if size == full) for lead in padded]
    return function(*[x.reshape(kept + x.shape[len(lead) :]) for x, kept, lead in zip(arrays, mapped, leads)])


def vectorize(
    pyfunc: Callable[..., Any], *, excluded: Collection[int | str] = frozenset(), signature: str | None = None
) -> Callable[..., Any]:
    """Make a function broadcast over its arguments, by `vmap`.

    `signature`, such as "(m,n),(n)->(m)", names the trailing axes that each call sees; without one it sees scalars.
    `excluded` holds the positions and keywords of arguments to pass as they are.
    """
    if not all(isinstance(key, (int, str)) for key in excluded):
        raise TypeError(with_user_line(f"vectorize can only exclude positions and keywords, but got {excluded}."))
    if any(isinstance(key, int) and key < 0 for key in excluded):
        raise ValueError(with_user_line(f"excluded={excluded} contains negative positions."))
    inputs, outputs = (None, None) if signature is None else _parse(signature)

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        keys = [key for key in given if key not in excluded]
        if inputs is not None and len(inputs) != len(keys):
            raise TypeError(with_user_line(f"Signature {signature} takes {len(inputs)} arguments, got {len(keys)}."))
        cores = dict(zip(keys, inputs or [()] * len(keys)))
        if any(given[key] is None and core for key, core in cores.items()):
            raise ValueError(with_user_line(f"Cannot pass None where signature {signature} has core dimensions."))
        keys = [key for key in keys if given[key] is not None]
        arrays = [jnp.asarray(given[key]) for key in keys]
        sizes: dict[str, int] = {}
        leads = [_leading_shape(x.shape, cores[key], sizes) for key, x in zip(keys, arrays)]
        check_rank_promotion("vectorize", leads)

        def call(*values: Array) -> Any:
            filled = given | dict(zip(keys, values))
            result = pyfunc(*[filled[i] for i in range(len(args))], **{key: filled[key] for key in kwargs})
            if outputs is not None:
                _check_outputs(result, outputs, sizes)
            return result

        return _broadcast_call(call, arrays, leads)

    return vectorized
