"""Mutable arrays. A `Ref` is read and written by indexing, eagerly and inside every transformation."""

from collections.abc import Callable
from typing import Any

from cotan import lax
from cotan._core import dtypes, hooks
from cotan._core.array import Array, ArrayImpl, aval_handlers, to_array, typeof
from cotan._core.avals import ShapedArray
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer
from cotan._core.typing import ArrayLike
from cotan.lax._convert import convert
from cotan.lax._refs import AbstractRef, Cell, get_p, is_ref, not_an_array, swap_p
from cotan.numpy import broadcast_to

__all__ = ["AbstractRef", "Ref", "addupdate", "empty_ref", "free_ref", "freeze", "get", "new_ref", "set", "swap"]

_WEAK_KINDS = {"i": "iu", "u": "iu", "f": "iuf", "c": "iufc"}  # the Python numbers that each kind of array can take


def _own(x: Any) -> Any:
    """An array that deleting or donating `x` leaves alone."""
    return x._alias(x.aval) if isinstance(x, ArrayImpl) else x


def _whole(ref: Any) -> Any:
    if type(ref) is RefView:
        return get(ref.parent, ref.index)
    if not is_ref(ref):
        raise TypeError(with_user_line(f"Expected a Ref, but got {type(ref).__name__}. Make one with new_ref."))
    return _own(get_p.bind(ref))


def _is_colon(part: slice) -> bool:
    return part.start is part.stop is part.step is None


def _checked_index(index: Any, array: Any) -> Any:
    """The index, or None if it takes everything."""
    parts = index if type(index) is tuple else (index,)
    slices = [part for part in parts if part is not ...]
    if index is None or (len(slices) <= array.ndim and all(type(x) is slice and _is_colon(x) for x in slices)):
        return None
    for part, size in zip(parts, array.shape):
        if type(part) is int and not -size <= part < size:
            raise ValueError(with_user_line(f"Out of bound indexer: index {part} on an axis of size {size} of a Ref."))
        if type(part) not in (int, slice):
            break
    return index


def _update(ref: Any, index: Any, value: ArrayLike, accumulate: bool) -> Any:
    """Write to a reference, and give the whole of what it held before."""
    old, given = _whole(ref), typeof(value)
    if is_ref(value):
        not_an_array()
    adapts = given.weak_type and given.kind in _WEAK_KINDS.get(old.aval.kind, "")
    if given.dtype != old.dtype and not adapts:
        raise ValueError(
            with_user_line(
                f"Invalid dtype for a write to a Ref of {old.dtype}: {given.dtype}. Convert it with `.astype`."
            )
        )
    value, index = convert(value, old.dtype, old.weak_type), _checked_index(index, old)
    if index is not None:
        new = old.at[index].add(value) if accumulate else old.at[index].set(value)
    else:
        new = lax.add(old, broadcast_to(value, old.shape)) if accumulate else broadcast_to(value, old.shape)
    if type(ref) is RefView:
        _update(ref.parent, ref.index, new, False)
    else:
        swap_p.bind(ref, _own(convert(new, old.dtype, old.weak_type)))
    return old


def _part(array: Any, index: Any) -> Array:
    return array if _checked_index(index, array) is None else array[index]


def get(ref: Any, idx: Any = None) -> Array:
    """`ref[idx]`: the elements as they are now. Later writes do not change the result."""
    return _part(_whole(ref), idx)


def set(ref: Any, idx: Any, value: ArrayLike) -> None:
    """`ref[idx] = value`."""
    _update(ref, idx, value, False)


def swap(ref: Any, idx: Any, value: ArrayLike) -> Array:
    """Write `value` at `idx`, and give what was there."""
    return _part(_update(ref, idx, value, False), idx)


def addupdate(ref: Any, idx: Any, x: ArrayLike) -> None:
    """`ref[idx] += x`, except that an element which `idx` names twice gets both additions."""
    _update(ref, idx, x, True)


class _Indexable:
    __getitem__ = get
    __setitem__ = set

    @property
    def at(self) -> "_At":
        """`ref.at[idx]` is a view: writing to it writes to that part of `ref`."""
        return _At(self)

    def get(self, idx: Any = None) -> Array:
        return get(self, idx)

    def set(self, value: ArrayLike, idx: Any = None) -> None:
        set(self, idx, value)

    def swap(self, value: ArrayLike, idx: Any = None) -> Array:
        return swap(self, idx, value)

    def addupdate(self, x: ArrayLike, idx: Any = None) -> None:
        addupdate(self, idx, x)


class RefView(_Indexable):
    def __init__(self, parent: Any, index: Any) -> None:
        self.parent, self.index = parent, index

    shape = property(lambda self: _whole(self).shape)
    dtype = property(lambda self: self.parent.dtype)
    ndim = property(lambda self: _whole(self).ndim)
    size = property(lambda self: _whole(self).size)


class _At:
    def __init__(self, ref: Any) -> None:
        self.ref = ref

    def __getitem__(self, index: Any) -> RefView:
        return RefView(self.ref, index)


class _TracersToo(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, (Cell, Tracer)) and is_ref(instance)


class Ref(Cell, _Indexable, metaclass=_TracersToo):
    """A mutable array, made by `new_ref`. Its shape and dtype never change."""

    shape = property(lambda self: self.aval.shape)
    dtype = property(lambda self: self.aval.dtype)
    ndim = property(lambda self: self.aval.ndim)
    size = property(lambda self: self.aval.size)
    sharding = property(lambda self: self._load().sharding)

    def __len__(self) -> int:
        return len(self._load())

    def __iter__(self) -> Any:
        return iter(get(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        not_an_array()

    def __reduce__(self) -> tuple[Any, ...]:
        return new_ref, (get(self),)

    def __repr__(self) -> str:
        if not isinstance(self._contents, ArrayImpl):
            return repr(self.aval)
        return "Ref" + repr(self._contents).removeprefix("Array").replace("\n  ", "\n")


def new_ref(init_val: ArrayLike, *, memory_space: Any = None, kind: str | None = None) -> Ref:
    """A mutable array that starts as `init_val`."""
    if is_ref(init_val):
        not_an_array()
    return Ref(_own(to_array(init_val)))


def empty_ref(ty: Any, memory_space: Any = None) -> Ref:
    """A mutable array with the shape and dtype of `ty`, to be written before it is read."""
    return Ref(hooks.zeros(ShapedArray(ty.shape, dtypes.checked(ty.dtype))))


def freeze(ref: Ref) -> Array:
    """The last value of a reference, which cannot be used afterwards."""
    value = _whole(ref)
    if not isinstance(ref, Cell) or not ref._at_home():
        raise ValueError(
            with_user_line("A Ref can be frozen or freed only in the function that made it. Read it with `ref[...]`.")
        )
    ref._contents = None
    return value


def free_ref(ref: Ref) -> None:
    """Give up a reference and its memory."""
    freeze(ref)


def _teach_tracers(name: str) -> None:
    """Give the tracers that stand for references one of `Ref`'s attributes, and leave other tracers as they are."""
    for_refs, for_arrays = getattr(_Indexable, name), getattr(Array, name, None)

    def attribute(tracer: Any) -> Callable[..., Any]:
        found = for_refs if type(tracer.aval) is AbstractRef else for_arrays
        if found is None:
            raise AttributeError(f"{type(tracer).__name__!r} object has no attribute {name!r}")
        return found.__get__(tracer)

    setattr(Tracer, name, property(attribute))


aval_handlers[Ref] = aval_handlers[Cell]
for _name in ("__getitem__", "__setitem__", "at", "get", "set", "swap", "addupdate"):
    _teach_tracers(_name)
