"""`Value`: the result of an operation in a program that is being built, and what can be done with it by name."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import scalar
from cotan._core.avals import ShapedArray
from cotan._core.primitive import Primitive
from cotan._core.typing import DType, DTypeLike, Shape
from cotan.lax._addressing import FILL_OR_DROP
from cotan.lax._gather import canonical_fill
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._naming import completed
from cotan.program._types import Dim, Names, Spec, any_dim, as_dims, check_name

if TYPE_CHECKING:
    from cotan.program._builder import Builder

Axes = str | Sequence[str]


def _unary(primitive: Primitive) -> Callable[["Value"], "Value"]:
    def method(self: "Value") -> "Value":
        return self._apply(primitive, [self], {})

    method.__doc__ = f"`lax.{primitive.name}` of each element."
    return method


def _binary(primitive: Primitive, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        operands, names = align(same_dtype(primitive.name, [other, self] if swapped else [self, other]))
        return self._apply(primitive, operands, {}, names)

    method.__doc__ = f"`lax.{primitive.name}` with a number, or with a value whose axes are matched by name."
    return method


def _reduction(primitive: Primitive, **params: Any) -> Callable[..., "Value"]:
    def method(self: "Value", *names: Axes) -> "Value":
        axes = self._axes(*names) if names else range(len(self.shape))
        return self._apply(primitive, [self], {"axes": tuple(sorted(axes)), **params})

    method.__doc__ = f"`lax.{primitive.name}` over the named axes, or over all if none is named."
    return method


class Value:
    """A value in a `Builder`. Elementwise results have the left operand's axes, and then the right one's others."""

    __slots__ = ("builder", "id", "spec")
    __array_ufunc__ = None  # so that a NumPy number on the left defers to the methods here

    def __init__(self, builder: "Builder", id: int, spec: Any) -> None:
        self.builder, self.id, self.spec = builder, id, spec

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.spec.dims

    @property
    def names(self) -> Names:
        return self.spec.names

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def __repr__(self) -> str:
        return f"Value(%{self.id}: {self.spec})"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value while its program is being built. Use `select` or `while_loop`.")

    def _apply(self, primitive: Primitive, args: Sequence["Value"], params: Any, names: Any = None) -> "Value":
        return innermost(args)._apply(primitive, args, params, names)

    def _axes(self, *groups: Axes) -> tuple[int, ...]:
        names = [name for group in groups for name in (group if isinstance(group, (list, tuple)) else [group])]
        axes = tuple(self.spec.axis(name) for name in names)
        if len(set(axes)) != len(axes):
            raise ProgramError(ErrorKind.DuplicateAxis, f"Name each axis once only, got {names}.")
        return axes

    neg = __neg__ = _unary(lax.neg_p)
    abs = __abs__ = _unary(lax.abs_p)
    exp, log, sqrt, tanh = _unary(lax.exp_p), _unary(lax.log_p), _unary(lax.sqrt_p), _unary(lax.tanh_p)
    sin, cos, tan = _unary(lax.sin_p), _unary(lax.cos_p), _unary(lax.tan_p)

    __add__, __radd__ = _binary(lax.add_p), _binary(lax.add_p, True)
    __sub__, __rsub__ = _binary(lax.sub_p), _binary(lax.sub_p, True)
    __mul__, __rmul__ = _binary(lax.mul_p), _binary(lax.mul_p, True)
    __truediv__, __rtruediv__ = _binary(lax.div_p), _binary(lax.div_p, True)
    __pow__, __rpow__ = _binary(lax.pow_p), _binary(lax.pow_p, True)
    add, sub, mul, div, pow = __add__, __sub__, __mul__, __truediv__, __pow__
    maximum, minimum = _binary(lax.max_p), _binary(lax.min_p)

    eq, ne = _binary(lax.eq_p), _binary(lax.ne_p)
    lt = __lt__ = _binary(lax.lt_p)
    le = __le__ = _binary(lax.le_p)
    gt = __gt__ = _binary(lax.gt_p)
    ge = __ge__ = _binary(lax.ge_p)
    __and__, __rand__ = _binary(lax.and_p), _binary(lax.and_p, True)
    __or__, __ror__ = _binary(lax.or_p), _binary(lax.or_p, True)
    __invert__ = _unary(lax.not_p)

    # Python's own `==` would give a bool, which `x * (x == 2)` would take for a number.
    def __eq__(self, other: object) -> Any:
        return False if other is None else self.eq(other)

    def __ne__(self, other: object) -> Any:
        return True if other is None else self.ne(other)

    __hash__ = object.__hash__

    sum = _reduction(lax.reduce_sum_p, out_sharding=None)
    max, min = _reduction(lax.reduce_max_p), _reduction(lax.reduce_min_p)

    def mean(self, *names: Axes) -> "Value":
        """The average of floats over the named axes, or over all if none is named."""
        if self.spec.aval.kind not in "fc":
            raise ProgramError(ErrorKind.DTypeMismatch, f"mean takes floats, got {self.spec}. Use `astype` first.")
        import cotan.numpy as jnp

        axes = self._axes(*names) if names else None
        return self.builder.call(lambda x: jnp.mean(x, axes), self)

    def select(self, on_true: Any, on_false: Any) -> "Value":
        """`on_true` where this boolean value holds, and `on_false` elsewhere."""
        if self.dtype != dtypes.bool_:
            raise ProgramError(ErrorKind.DTypeMismatch, f"select needs a boolean condition, got {self.spec}.")
        if not isinstance(on_true, Value) and not isinstance(on_false, Value):
            on_true = self.builder.constant(np.asarray(on_true, dtypes.result_type(on_true, on_false)))
        operands = [self, *same_dtype("select", [on_true, on_false])]
        dims = _all_dims(operands)
        condition, on_true, on_false = (x.broadcast_to(dims) for x in operands)
        return self._apply(lax.select_n_p, [condition, on_false, on_true], {})

    def astype(self, dtype: DTypeLike) -> "Value":
        """The same numbers in another dtype."""
        params = {"new_dtype": Spec(dtype).dtype, "weak_type": False, "sharding": None}
        return self._apply(lax.convert_element_type_p, [self], params)

    def transpose(self, *names: Axes) -> "Value":
        """The same value with its axes in this order."""
        order = self._axes(*names)
        if len(order) != len(self.shape):
            raise ProgramError(ErrorKind.RankMismatch, f"transpose needs every axis of {self.spec}, got {names}.")
        return self if order == tuple(sorted(order)) else self._apply(lax.transpose_p, [self], {"permutation": order})

    def broadcast_to(self, dims: Any) -> "Value":
        """This value with exactly these axes, which must include its own, repeated along the new ones."""
        target = Spec(self.dtype, dims.dims if isinstance(dims, Spec) else dims)
        for dim in self.dims:
            _check_extent(dim, target.extent(dim.name))
        ordered = self.transpose([name for name in target.names if name in self.names])
        if len(target.names) == len(self.names):
            return ordered
        params = {"shape": target.shape, "broadcast_dimensions": tuple(map(target.axis, ordered.names))}
        return self._apply(lax.broadcast_in_dim_p, [ordered], params | {"sharding": None}, target.names)

    def reshape(self, dims: Any) -> "Value":
        """The same elements, in row-major order, along other axes."""
        target = Spec(self.dtype, dims.dims if isinstance(dims, Spec) else dims)
        if math.prod(target.shape) != math.prod(self.shape):
            raise ProgramError(ErrorKind.ShapeMismatch, f"{self.spec} and {target} differ in size.")
        params = {"new_sizes": target.shape, "dimensions": None, "sharding": None}
        return self._apply(lax.reshape_p, [self], params, target.names)

    def rename(self, old: Any = (), new: str | None = None, /, **more: str) -> "Value":
        """New names for some axes: `rename("a", "b")`, `rename({"a": "b"})` or `rename(a="b")`."""
        changes: Any = ({old: new} if isinstance(old, str) else dict(old)) | more
        self._axes(list(changes))
        for name in changes.values():
            check_name(name)
        return self.reshape([any_dim(changes.get(dim.name, dim.name), dim.extent) for dim in self.dims])

    def split(self, name: str, /, *dims: Any, **extents: Any) -> "Value":
        """Replace one axis by several, the outermost first, as in `split("pixel", row=2, col=3)`."""
        axis, parts = self.spec.axis(name), [dim for group in (*dims, extents) for dim in as_dims(group)]
        _check_extent(self.dims[axis], math.prod(dim.extent for dim in parts))
        return self.reshape([*self.dims[:axis], *parts, *self.dims[axis + 1 :]])

    def merge(self, names: Sequence[str], name: str) -> "Value":
        """Replace several axes, the outermost first, by one, which goes where the leftmost of them was."""
        axes = self._axes(names)
        merged = Dim(name, math.prod(self.shape[axis] for axis in axes))
        place, others = min(axes, default=0), [dim for axis, dim in enumerate(self.dims) if axis not in axes]
        order = [*others[:place], *(self.dims[axis] for axis in axes), *others[place:]]
        return self.transpose([dim.name for dim in order]).reshape([*others[:place], merged, *others[place:]])

    def contract(self, other: "Value", names: Axes) -> "Value":
        """The sum of products over the named axes. Other shared axes are batched, and come first."""
        left, right = same_dtype("contract", [self, other])
        summed = left._axes(names), right._axes(names)
        _all_dims([left, right])
        shared = [name for axis, name in enumerate(left.names) if name in right.names and axis not in summed[0]]
        numbers = summed, (left._axes(shared), right._axes(shared))
        params = {"dimension_numbers": numbers, "precision": None, "preferred_element_type": None, "out_sharding": None}
        return self._apply(lax.dot_general_p, [left, right], params)

    def _addressed(self, ids: "Value", name: str) -> tuple[Spec, "Value", tuple[Any, ...]]:
        """The type of the slices that `ids` picks along an axis, `ids` as `lax` takes them, and dimension numbers."""
        axis = self.spec.axis(name)
        if not isinstance(ids, Value) or ids.spec.aval.kind not in "iu":
            raise ProgramError(ErrorKind.DTypeMismatch, f"Positions must be a value of integers, got {ids}.")
        picked = Spec(self.dtype, [*self.dims[:axis], *ids.dims, *self.dims[axis + 1 :]])
        column = ids.reshape(list(map(any_dim, completed([*ids.names, None]), (*ids.shape, 1))))
        window = (*range(axis), *range(axis + len(ids.shape), len(picked.shape)))
        return picked, column, (window, (axis,), (axis,))

    def gather(self, ids: "Value", axis: str) -> "Value":
        """The slices at positions `ids` along an axis, which gives way to the axes of `ids`.

        A position outside `range(extent)` gives NaN, or an integer type's extreme.
        """
        picked, column, numbers = self._addressed(ids, axis)
        params = {
            "dimension_numbers": lax.GatherDimensionNumbers(*numbers),
            "slice_sizes": tuple(1 if dim.name == axis else dim.extent for dim in self.dims),
            "fill_value": canonical_fill(self.spec.aval, None),
        }
        return self._apply(lax.gather_p, [self, column], params | _NO_PROMISES, picked.names)

    def scatter_add(self, ids: "Value", updates: "Value", axis: str) -> "Value":
        """Add `updates`, which has the axes that `gather` would give, at `ids`. Positions out of range are dropped."""
        picked, column, numbers = self._addressed(ids, axis)
        updates = same_dtype("scatter_add", [self, updates])[1].broadcast_to(picked)
        params = {"dimension_numbers": lax.ScatterDimensionNumbers(*numbers), "update_jaxpr": None, "update_consts": ()}
        return self._apply(lax.scatter_add_p, [self, column, updates], params | _NO_PROMISES)


_NO_PROMISES = {"unique_indices": False, "indices_are_sorted": False, "mode": FILL_OR_DROP}


def innermost(values: Sequence[Value]) -> "Builder":
    """Where an operation on these values belongs: a loop's body may use the values of the builders around it."""
    return max((x.builder for x in values), key=lambda builder: builder._depth)


def _check_extent(dim: Dim, extent: Any) -> None:
    if dim.extent != extent:
        message = f"Axis {dim.name!r} has extent {dim.extent} in one place and {extent} in another."
        raise ProgramError(ErrorKind.AxisExtentMismatch, message)


def _all_dims(values: Sequence[Value]) -> list[Dim]:
    found: dict[str, Dim] = {}
    for dim in (dim for x in values for dim in x.dims):
        _check_extent(found.setdefault(dim.name, dim), dim.extent)
    return list(found.values())


def align(values: Sequence[Value]) -> tuple[list[Value], Names]:
    """The operands of an elementwise primitive, which takes scalars as they are, and the names of its result."""
    dims = _all_dims(values)
    return [x.broadcast_to(dims) if x.shape else x for x in values], tuple(dim.name for dim in dims)


def same_dtype(name: str, operands: Sequence[Any]) -> list[Value]:
    """Values of one dtype, which numbers among the operands take on if they can."""
    values = [x for x in operands if isinstance(x, Value)]
    first = values[0]
    if any(x.dtype != first.dtype for x in values):
        message = f"{name} needs operands of one dtype, got {[x.spec for x in values]}. Convert one with `astype`."
        raise ProgramError(ErrorKind.DTypeMismatch, message)

    def constant(number: Any) -> Value:
        number = number.item() if isinstance(number, np.generic) else number
        if first.spec.aval.kind not in {bool: "biufc", int: "iufc", float: "fc", complex: "c"}.get(type(number), ""):
            message = f"{name} cannot combine {first.spec} with {number!r:.50}. Use `astype`, or `Builder.constant`."
            raise ProgramError(ErrorKind.DTypeMismatch, message)
        return innermost(values).constant(scalar(number, ShapedArray((), first.dtype)))

    return [x if isinstance(x, Value) else constant(x) for x in operands]
