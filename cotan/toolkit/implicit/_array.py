"""`ImplicitArray`: a dataclass whose fields describe an array."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import cotan
from cotan import tree_util
from cotan._core.source import with_user_line
from cotan.core import ShapedArray


def aux_field(*, metadata: dict[str, Any] | None = None, **options: Any) -> Any:
    """A `dataclasses.field` that is static: hashable, part of the pytree's structure, and never traced."""
    return dataclasses.field(metadata={**(metadata or {}), "static": True}, **options)


class _GivenOrInferred:
    """`shape` or `dtype`. Unless it was given it follows the leaves, which `vmap` and `tree.map` may change."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, array: Any, owner: Any = None) -> Any:
        if array is None:
            return self
        given = vars(array).get(self.name)
        return getattr(array._inferred_type(), self.name) if given is None else given

    def __set__(self, array: Any, value: Any) -> None:
        convert = tuple if self.name == "shape" else cotan.dtypes.canonicalize_dtype
        vars(array)[self.name] = None if value is None or value is self else convert(value)


@dataclasses.dataclass(eq=False)
class ImplicitArray(abc.ABC):
    """Subclass this as a dataclass and define `materialize`. The subclass is a pytree of all but its `aux_field`s.

    `shape` and `dtype` are keyword arguments; left out, they are those of what `materialize` would give.
    """

    warn_on_materialize: ClassVar[bool] = True

    _: dataclasses.KW_ONLY
    shape: Any = aux_field(default=_GivenOrInferred(), repr=False, compare=False)
    dtype: Any = aux_field(default=_GivenOrInferred(), repr=False, compare=False)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        tree_util.register_pytree_with_keys(cls, _flatten, functools.partial(_unflatten, cls))

    def __post_init__(self) -> None:  # noqa: B027
        """Nothing: it is here for a subclass's own to call."""

    @abc.abstractmethod
    def materialize(self) -> Any:
        """The array that this stands for."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _inferred_type(self) -> Any:
        leaves, tree = tree_util.tree_flatten(self)
        return _materialized_type(tree, tuple(map(cotan.typeof, leaves)))

    def _type(self) -> ShapedArray:
        return ShapedArray(self.shape, self.dtype)

    def _with(self, **changes: Any) -> Self:
        """A copy with other fields. As in unflattening, no constructor runs."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def _map_fields(self, function: Callable[[Any], Any]) -> Self:
        """A copy with `function` applied to each array, implicit or not, in the fields."""
        names = _field_names(type(self))[0]
        return self._with(**{name: map_arrays(function, getattr(self, name)) for name in names})


ArrayValue = cotan.Array | ImplicitArray


@functools.cache
def _field_names(cls: Any) -> tuple[list[str], list[str]]:
    """The names of the fields that hold arrays, and of the static ones."""
    static = {f.name: f.metadata.get("static") or f.name in ("shape", "dtype") for f in dataclasses.fields(cls)}
    return [name for name in static if not static[name]], [name for name in static if static[name]]


def _flatten(array: ImplicitArray) -> tuple[list[Any], tuple[Any, ...]]:
    dynamic, static = _field_names(type(array))
    children = [(tree_util.GetAttrKey(name), getattr(array, name)) for name in dynamic]
    return children, tuple(vars(array).get(name) for name in static)


def _unflatten(cls: Any, statics: Sequence[Any], children: Sequence[Any]) -> ImplicitArray:
    dynamic, static = _field_names(cls)
    array = object.__new__(cls)
    vars(array).update(zip(dynamic + static, [*children, *statics]))
    return array


@functools.lru_cache(maxsize=1024)
def _materialized_type(tree: Any, avals: tuple[Any, ...]) -> Any:
    def build(*leaves: Any) -> Any:
        return tree.unflatten(leaves)._map_fields(materialize_nested).materialize()

    return cotan.eval_shape(build, *[cotan.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals])


def is_implicit(x: Any) -> bool:
    return isinstance(x, ImplicitArray)


def map_arrays(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """`tree.map`, to which an implicit array is a leaf."""
    return tree_util.tree_map(function, tree, *rest, is_leaf=is_implicit)


def checked_materialize(array: ImplicitArray) -> Any:
    result = array.materialize()
    result = result if is_implicit(result) else cotan.numpy.asarray(result)
    given = vars(array)
    if any(given.get(name) is not None and given[name] != getattr(result, name) for name in ("shape", "dtype")):
        raise TypeError(
            with_user_line(
                f"{type(array).__name__} says that it is {array._type().str_short()}, but its `materialize` gave shape "
                f"{result.shape} and dtype {result.dtype}. Leave out `shape` and `dtype`, and they will be inferred."
            )
        )
    return result


def materialize_nested(tree: Any) -> Any:
    """The pytree with plain arrays in place of its implicit ones, which may be made of further implicit arrays."""

    def dense(x: Any) -> Any:
        return dense(checked_materialize(x._map_fields(dense))) if is_implicit(x) else x

    return map_arrays(dense, tree)
