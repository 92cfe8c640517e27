"""What the axes of a primitive's result are called, when nobody says.

Stored programs leave out the names that `_BY_PRIMITIVE` and `_aligned` give, so those rules must never change.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotan._core.primitive import Primitive
from cotan._core.typing import Shape
from cotan.lax._builtin import Builtin
from cotan.program._types import Names, Spec, is_reserved

Guess = list[str | None]
Params = Mapping[str, Any]


def result_names(primitive: Primitive, specs: Sequence[Spec], params: Params, shape: Shape) -> Names:
    """The names of a result of this shape, from the types of the operands."""
    if not shape:
        return ()
    if getattr(primitive, "elementwise", False):
        return completed(_aligned(specs, shape))
    if isinstance(primitive, Builtin) and (rule := _BY_PRIMITIVE.get(primitive.name)) is not None:
        return completed(rule(specs, params, shape))
    alike = [spec for spec in specs if spec.shape == shape]
    return completed(_aligned(alike, shape))


def completed(guess: Sequence[str | None]) -> Names:
    """Distinct names: an axis with none, or with an earlier one's, gets the first free of `#axis`, `#axis+1`, ..."""
    names: list[str] = []
    for axis, name in enumerate(guess):
        if name is None or name in names:
            free = (f"#{number}" for number in itertools.count(axis))
            name = next(other for other in free if other not in names and other not in guess)
        names.append(name)
    return tuple(names)


def _aligned(specs: Sequence[Spec], shape: Shape) -> Guess:
    """For each axis, the first name that is not reserved among the operands that have it in full."""
    specs = [spec for spec in specs if len(spec.shape) == len(shape)]
    guess: Guess = []
    for axis, extent in enumerate(shape):
        names = [spec.names[axis] for spec in specs if spec.shape[axis] == extent]
        guess.append(min(names, key=is_reserved, default=None))
    return guess


def _without(spec: Spec, *dropped: Sequence[int]) -> Guess:
    return [name for axis, name in enumerate(spec.names) if not any(axis in axes for axes in dropped)]


def _broadcast(specs: Sequence[Spec], params: Params, shape: Shape) -> Guess:
    guess: Guess = [None] * len(shape)
    for dim, axis in zip(specs[0].dims, params["broadcast_dimensions"]):
        guess[axis] = dim.name if dim.extent == shape[axis] else None
    return guess


def _reshape(specs: Sequence[Spec], params: Params, shape: Shape) -> Guess:
    """An axis keeps its name if it has the same extent, and as many elements before it."""

    def places(extents: Shape) -> list[tuple[Any, Any]]:
        return list(zip(itertools.accumulate(extents, lambda a, b: a * b, initial=1), extents))

    known = {} if params.get("dimensions") else dict(zip(places(specs[0].shape), specs[0].names))
    return [known.get(place) for place in places(shape)]


def _dot(specs: Sequence[Spec], params: Params, shape: Shape) -> Guess:
    (left, right), (summed, batch) = specs, params["dimension_numbers"]
    shared = [min(left.names[a], right.names[b], key=is_reserved) for a, b in zip(*batch)]
    return [*shared, *_without(left, summed[0], batch[0]), *_without(right, summed[1], batch[1])]


def _gather(specs: Sequence[Spec], params: Params, shape: Shape) -> Guess:
    window, collapsed, _, batching, _ = params["dimension_numbers"]
    guess: Guess = list(specs[1].names[:-1])
    for axis, name in zip(window, _without(specs[0], collapsed, batching)):
        guess.insert(axis, name)
    return guess


def _like_first(specs: Sequence[Spec], params: Params, shape: Shape) -> Guess:
    return list(specs[0].names)


_BY_PRIMITIVE: dict[str, Callable[[Sequence[Spec], Params, Shape], Guess]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "dot_general": _dot,
    "gather": _gather,
    "transpose": lambda specs, params, shape: [specs[0].names[axis] for axis in params["permutation"]],
    "squeeze": lambda specs, params, shape: _without(specs[0], params["dimensions"]),
    "sparse_cross_entropy": lambda specs, params, shape: _without(specs[0], [params["axis"]]),
    **dict.fromkeys(("scatter-add", "slice", "dynamic_slice", "pad", "concatenate", "split"), _like_first),
    **dict.fromkeys(
        "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor argmax argmin".split(),
        lambda specs, params, shape: _without(specs[0], params["axes"]),
    ),
}
