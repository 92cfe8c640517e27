"""`scatter` and its kin: write to windows of an array at computed positions.

Updates that meet at one element are applied in the row-major order of the updates. Narrow floats are combined in
float32, and rounded once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, typeof
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import eval_jaxpr
from cotan._core.sizes import at_most, is_symbolic
from cotan._core.source import with_user_line
from cotan._core.staging import trace_to_jaxpr
from cotan._core.typing import ArrayLike, Shape
from cotan.interpreters import ad, batching
from cotan.lax import _addressing, _arithmetic, _creation, _logic, _shapes, _slicing
from cotan.lax._addressing import CLIP, FILL_OR_DROP, GatherScatterMode, ScatterDimensionNumbers
from cotan.lax._builtin import aval_of
from cotan.lax._elementwise import widen
from cotan.lax._gather import gather
from cotan.lax._typed import cast, index_dtype, positions_like, run_on_numpy, zero_unless

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_add_p",
    "scatter_apply",
    "scatter_max",
    "scatter_max_p",
    "scatter_min",
    "scatter_min_p",
    "scatter_mul",
    "scatter_mul_p",
    "scatter_p",
    "scatter_sub",
    "scatter_sub_p",
]


def window_sizes(ndim: int, updates: Shape, numbers: ScatterDimensionNumbers) -> Shape:
    sizes = [1] * ndim
    for axis, position in zip(_addressing.window_axes(ndim, numbers), numbers.update_window_dims):
        sizes[axis] = updates[position]
    return tuple(sizes)


def _read_back(x: Any, indices: Any, shape: Shape, params: dict[str, Any], dropped: Any = 0) -> Any:
    """For each update, the element of `x` that it goes to, or `dropped` if it goes nowhere."""
    aval, numbers = typeof(x), params["dimension_numbers"]
    if not aval.size:
        return _shapes.broadcast(scalar_like(x, dropped), shape)
    return gather(
        x,
        indices,
        numbers,
        window_sizes(aval.ndim, shape, numbers),
        unique_indices=params["unique_indices"],
        indices_are_sorted=params["indices_are_sorted"],
        mode=CLIP if params["mode"] is CLIP else FILL_OR_DROP,
        fill_value=dropped,
    )


def one_by_one(
    combine: Callable[[Any, Any], Any], operand: Any, indices: Any, updates: Any, params: dict[str, Any]
) -> Any:
    """Any scatter, as a loop over the updates."""
    from cotan.lax._dynamic import read_element, write_element  # these modules build on this one
    from cotan.lax._scan import scan

    aval, given = typeof(operand), typeof(updates)
    # Dropped updates go to a spare element at the end.
    spare = 2**31 - 1 if is_symbolic(aval.size) else aval.size  # a position beyond the end is clipped to it
    targets = _read_back(positions_like(operand), indices, given.shape, params, dropped=spare)
    flat = _slicing.pad(_shapes.reshape(operand, (aval.size,)), scalar_like(operand, 0), [(0, 1, 0)])

    def step(flat: Any, item: Any) -> tuple[Any, None]:
        target, update = item
        return write_element(flat, target, combine(read_element(flat, target), update)), None

    flat, _ = scan(step, flat, [_shapes.reshape(x, (given.size,)) for x in (targets, updates)])
    return _shapes.reshape(_slicing.slice(flat, (0,), (aval.size,)), aval.shape)


class ScatterBase(_addressing.Indexing):
    """The rules that all scatters share. Only `scatter_apply` sets the parameter `update_jaxpr`."""

    ufunc: Any = None
    combine: Any = None
    kinds = "biufc"

    def abstract(
        self, operand: ShapedArray, indices: ShapedArray, updates: ShapedArray, *, dimension_numbers: Any, **params: Any
    ) -> ShapedArray:
        self.check_dtypes((operand, updates))
        self.check_kind(operand, self.kinds)
        _addressing.check_numbers(self.name, operand, indices, dimension_numbers)
        window = dimension_numbers.update_window_dims
        listed = tuple(size for axis, size in enumerate(updates.shape) if axis not in window)
        if updates.ndim != len(window) + indices.ndim - 1 or listed != indices.shape[:-1]:
            raise TypeError(
                f"Apart from their window axes {window}, the updates of {self.name} must have the shape "
                f"{indices.shape[:-1]} of the indices; their shape is {updates.shape}."
            )
        for axis, position in zip(_addressing.window_axes(operand.ndim, dimension_numbers), window):
            if updates.shape[position] > operand.shape[axis]:
                raise TypeError(
                    f"The windows of {self.name} must fit in the operand: axis {position} of the updates "
                    f"{updates.shape} is longer than axis {axis} of {operand.shape}."
                )
        return operand.update(vma=operand.vma | indices.vma | updates.vma)

    def reference(self, operand: np.ndarray, indices: np.ndarray, updates: np.ndarray, **params: Any) -> np.ndarray:
        if not operand.nbytes or not updates.size:
            return operand
        if params["update_jaxpr"] is not None:
            return run_on_numpy(self.expand, operand, indices, updates, **params)
        numbers = params["dimension_numbers"]
        sizes = window_sizes(operand.ndim, updates.shape, numbers)
        offsets, outside = _addressing.element_offsets(operand.shape, indices, numbers, sizes)
        if outside is not None and params["mode"] is not CLIP:
            kept = np.broadcast_to(~outside, updates.shape)
            offsets, updates = offsets[kept], updates[kept]
        flat = operand.flatten()
        if self.ufunc is None:
            flat[offsets.reshape(-1)] = updates.reshape(-1)
        else:
            flat = widen(flat)
            self.ufunc.at(flat, offsets.reshape(-1), widen(updates).reshape(-1))
        return flat.reshape(operand.shape)

    def expand_complex(self, operand: Any, indices: Any, updates: Any, **params: Any) -> Any:
        return one_by_one(self.combine, operand, indices, updates, params)

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, dimension_numbers: Any, **params: Any) -> Any:
        size = batching.batch_size(args, dims)
        operand, updates = (batching.bdim_at_front(args[i], dims[i], size) for i in (0, 2))
        if dims[1] is None:
            indices, numbers = args[1], _addressing.with_window_axis(dimension_numbers)
        else:
            indices, numbers = batching.moveaxis(args[1], dims[1], 0), _addressing.with_batching_axis(dimension_numbers)
        return self.bind(operand, indices, updates, dimension_numbers=numbers, **params), 0

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        if type(tangents[0]) is ad.Zero and type(tangents[2]) is ad.Zero:
            return out, ad.Zero.from_primal_value(out)
        return out, self.tangent(out, primals, tangents[0], tangents[2], params)

    def tangent(
        self, out: Any, primals: Sequence[Any], operand_dot: Any, updates_dot: Any, params: dict[str, Any]
    ) -> Any:
        """The rule for a scatter that is linear in the operand and the updates together."""
        return self.bind(ad.instantiate_zeros(operand_dot), primals[1], ad.instantiate_zeros(updates_dot), **params)


class ScatterAdd(ScatterBase):
    """Add the updates."""

    ufunc = np.add
    combine = staticmethod(_arithmetic.add)

    def tangent(
        self, out: Any, primals: Sequence[Any], operand_dot: Any, updates_dot: Any, params: dict[str, Any]
    ) -> Any:
        return (
            operand_dot
            if type(updates_dot) is ad.Zero
            else super().tangent(out, primals, operand_dot, updates_dot, params)
        )

    def transpose(self, cotangent: Any, operand: Any, indices: Any, updates: Any, **params: Any) -> list[Any]:
        read = _read_back(cotangent, indices, updates.aval.shape, params) if ad.is_undefined_primal(updates) else None
        return [cotangent if ad.is_undefined_primal(operand) else None, None, read]


class ScatterSub(ScatterAdd):
    """Subtract the updates."""

    ufunc: Any = np.subtract
    combine = staticmethod(_arithmetic.sub)
    kinds = "iufc"

    def transpose(self, cotangent: Any, operand: Any, indices: Any, updates: Any, **params: Any) -> list[Any]:
        kept, _, read = super().transpose(cotangent, operand, indices, updates, **params)
        return [kept, None, None if read is None else _arithmetic.neg(read)]


class ScatterMul(ScatterBase):
    """Multiply by the updates."""

    ufunc = np.multiply
    combine = staticmethod(_arithmetic.mul)

    def tangent(
        self, out: Any, primals: Sequence[Any], operand_dot: Any, updates_dot: Any, params: dict[str, Any]
    ) -> Any:
        operand, indices, updates = primals
        scaled = operand_dot if type(operand_dot) is ad.Zero else self.bind(operand_dot, indices, updates, **params)
        if type(updates_dot) is ad.Zero:
            return scaled
        if not params["unique_indices"]:
            raise NotImplementedError(
                with_user_line("scatter_mul gradients are only implemented if `unique_indices=True`.")
            )
        spread = scatter_add_p.bind(_creation.zeros(typeof(out)), indices, updates_dot, **params)
        return ad.add_tangents(scaled, _arithmetic.mul(operand, spread))

    def transpose(self, cotangent: Any, operand: Any, indices: Any, updates: Any, **params: Any) -> list[Any]:
        if ad.is_undefined_primal(updates):
            raise NotImplementedError("scatter_mul is not linear in its updates, so it cannot be transposed in them.")
        return [self.bind(cotangent, indices, updates, **params), None, None]


class _ScatterExtreme(ScatterBase):
    def tangent(
        self, out: Any, primals: Sequence[Any], operand_dot: Any, updates_dot: Any, params: dict[str, Any]
    ) -> Any:
        """The mean tangent of the values that tie for each place."""
        operand, indices, updates = primals
        aval = typeof(out)
        kept = _logic.eq(operand, out)
        taken = _logic.eq(updates, _read_back(out, indices, typeof(updates).shape, params))
        ties = scatter_add_p.bind(cast(kept, dtypes.int32), indices, cast(taken, dtypes.int32), **params)
        total = zero_unless(kept, ad.instantiate_zeros(operand_dot))
        if type(updates_dot) is not ad.Zero:
            total = scatter_add_p.bind(total, indices, zero_unless(taken, updates_dot), **params)
        return _arithmetic.div(total, cast(_arithmetic.max(ties, scalar_like(ties, 1)), aval.dtype))


class ScatterMin(_ScatterExtreme):
    """Keep the smaller of each element and its updates."""

    ufunc = np.minimum
    combine = staticmethod(_arithmetic.min)


class ScatterMax(_ScatterExtreme):
    """Keep the larger of each element and its updates."""

    ufunc = np.maximum
    combine = staticmethod(_arithmetic.max)


class Scatter(ScatterBase):
    """Replace each element by its last update, or by `update_jaxpr(element, update)` for each of its updates."""

    kinds = "biufc0x"
    expand_complex: Any = None

    def expand(self, operand: Any, indices: Any, updates: Any, **params: Any) -> Any:
        def combine(old: Any, update: Any) -> Any:
            jaxpr = params["update_jaxpr"]
            return update if jaxpr is None else eval_jaxpr(jaxpr, [], old, update)[0]

        return one_by_one(combine, operand, indices, updates, params)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return (super().jvp if params["update_jaxpr"] is None else self._expanded_jvp)(primals, tangents, **params)

    def transpose(self, cotangent: Any, operand: Any, indices: Any, updates: Any, **params: Any) -> list[Any]:
        given, results = aval_of(updates), [None] * 3
        if ad.is_undefined_primal(operand):
            results[0] = self.bind(cotangent, indices, _creation.zeros(given), **params)
        if ad.is_undefined_primal(updates):
            results[2] = _read_back(cotangent, indices, given.shape, params)
            if not params["unique_indices"] and not at_most(math.prod(typeof(indices).shape[:-1]), 1):
                # An update that a later one overwrites has no effect. Scatter each one's number to see which remain.
                numbered = positions_like(results[2])
                nobody = _creation.zeros(ShapedArray(typeof(cotangent).shape, index_dtype(given.size)))
                winners = _read_back(self.bind(nobody, indices, numbered, **params), indices, given.shape, params)
                results[2] = zero_unless(_logic.eq(winners, numbered), results[2])
        return results


scatter_p = Scatter("scatter")
scatter_add_p = ScatterAdd("scatter-add")
scatter_sub_p = ScatterSub("scatter-sub")
scatter_mul_p = ScatterMul("scatter-mul")
scatter_min_p = ScatterMin("scatter-min")
scatter_max_p = ScatterMax("scatter-max")


def scatter_parameters(
    numbers: Any, indices_are_sorted: bool, unique_indices: bool, mode: Any, jaxpr: Any = None
) -> dict[str, Any]:
    return {
        "dimension_numbers": _addressing.canonical_numbers(numbers, ScatterDimensionNumbers),
        "indices_are_sorted": bool(indices_are_sorted),
        "unique_indices": bool(unique_indices),
        "mode": GatherScatterMode.from_any(mode),
        "update_jaxpr": jaxpr,
        "update_consts": (),
    }


def _public(primitive: ScatterBase, doc: str) -> Callable[..., Array]:
    def function(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | GatherScatterMode | None = None,
    ) -> Array:
        params = scatter_parameters(dimension_numbers, indices_are_sorted, unique_indices, mode)
        return primitive.bind(operand, scatter_indices, updates, **params)

    function.__name__ = function.__qualname__ = primitive.name.replace("-", "_")
    function.__doc__ = f"{doc} `x.at[...]` is the easy way to use it."
    return function


scatter = _public(scatter_p, "Replace windows of `operand` by `updates`; the last update of an element wins.")
scatter_add = _public(scatter_add_p, "Add `updates` to windows of `operand`.")
scatter_sub = _public(scatter_sub_p, "Subtract `updates` from windows of `operand`.")
scatter_mul = _public(scatter_mul_p, "Multiply windows of `operand` by `updates`.")
scatter_min = _public(scatter_min_p, "Lower windows of `operand` to `updates` where those are smaller.")
scatter_max = _public(scatter_max_p, "Raise windows of `operand` to `updates` where those are larger.")


def scatter_apply(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    func: Callable[[Array], Array],
    dimension_numbers: ScatterDimensionNumbers,
    *,
    update_shape: Sequence[int] = (),
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: str | GatherScatterMode | None = None,
) -> Array:
    """Apply a scalar function to windows of `operand`, once for each time that an element is named."""
    element = typeof(operand).update(shape=())
    jaxpr, consts = trace_to_jaxpr(lambda old, _: [func(old)], [element, element])
    result = jaxpr.outvars[0].aval
    if result.shape or result.dtype != element.dtype:
        raise TypeError(with_user_line(f"The function of scatter_apply must map {element} to the same; got {result}."))
    params = scatter_parameters(dimension_numbers, indices_are_sorted, unique_indices, mode, jaxpr)
    args = operand, scatter_indices, _creation.zeros(element.update(shape=tuple(update_shape)))
    if not consts:
        return scatter_p.bind(*args, **params)
    # A parameter cannot hold the arrays that the function closes over.
    scatter_p.infer([typeof(x) for x in args], params)
    closed = functools.partial(eval_jaxpr, jaxpr, consts)
    return one_by_one(lambda old, update: closed(old, update)[0], *args, params)
