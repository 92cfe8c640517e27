"""`Array`, its concrete implementation, and the conversion of outside values to arrays."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cotan._core import dtypes, hooks
from cotan._core.avals import ShapedArray, ShapeDtypeStruct, SymbolicSize
from cotan._core.config import settings
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, Shape

_ALIGNED = 16 << 10  # bytes from which a copy starts on a cache line, so that no vector load straddles two


class Array:
    """An immutable n-dimensional array, concrete or traced. `cotan.numpy` adds its methods and operators."""

    __slots__ = ("aval", "__weakref__")
    __array_priority__ = 100  # so that `numpy_array + array` comes to us
    __module__ = "cotan"
    aval: Any

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    @property
    def dtype(self) -> DType:
        return self.aval.dtype

    @property
    def ndim(self) -> int:
        return self.aval.ndim

    @property
    def size(self) -> int:
        return self.aval.size

    @property
    def weak_type(self) -> bool:
        return self.aval.weak_type

    def __len__(self) -> int:
        if not self.aval.shape:
            raise TypeError("len() of unsized object")
        return self.aval.shape[0]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> "Array": ...
        def __iter__(self) -> Iterator["Array"]: ...
        def _unary(self) -> "Array": ...
        def _binary(self, other: Any) -> "Array": ...
        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
        def __index__(self) -> int: ...
        def __int__(self) -> int: ...
        def __float__(self) -> float: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...

        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary


def check_scalar(x: Array, conversion: str) -> None:
    if x.aval.kind == "x":
        raise TypeError(f"An array of dtype {x.dtype} cannot be converted to a Python {conversion}.")
    if x.aval.shape:
        raise TypeError(with_user_line(f"Only scalar arrays can be converted to Python scalars; got ndim={x.ndim}"))


def check_truth(x: Array) -> None:
    if x.aval.kind == "x":
        raise TypeError(with_user_line(f"An array of dtype {x.dtype} has no truth value."))
    if x.aval.size != 1:
        what = "an empty array" if x.aval.size == 0 else "an array with more than one element"
        raise ValueError(with_user_line(f"The truth value of {what} is ambiguous. Use a.any() or a.all()"))


def check_index(x: Array) -> None:
    if x.aval.shape or x.aval.kind not in "iu":
        raise TypeError("Only integer scalar arrays can be converted to a scalar index.")


class ArrayImpl(Array):
    """An array that has a value, or will have once the call that makes it ends.

    `_value` is a C-contiguous, aligned NumPy array of dtype `aval.storage` that nobody writes to. It is None while
    `_pending` (whose `result()` waits for it) is at work, and after deletion.
    """

    __slots__ = ("_value", "_pending", "_sharding", "_device", "_buffer")
    __hash__ = None  # type: ignore[assignment]
    _value: Any
    _pending: Any
    _sharding: Any  # set if the array is committed to its device
    _device: Any  # the next two are set only once an accelerator is in use; see `device_array.py`
    _buffer: Any

    def __init__(self, aval: ShapedArray, value: np.ndarray | None) -> None:
        self.aval = aval
        self._value = value

    def _numpy(self) -> np.ndarray:
        """The stored elements, not to be written to or handed to users."""
        pending = getattr(self, "_pending", None) if self._value is None else None
        if pending is not None:
            self._value = pending.result()
            self._pending = None
        if self._value is None:
            raise RuntimeError(
                with_user_line(
                    f"Array has been deleted with shape={self.aval.str_short()}. "
                    "It was donated to a jitted call or deleted; use that call's result, or pass it a copy."
                )
            )
        return self._value

    def _alias(self, aval: ShapedArray) -> "ArrayImpl":
        """Another array with the same memory and place, which may have another weak type."""
        result = ArrayImpl(aval, self._numpy())
        if getattr(self, "_device", None) is not None:
            result._device, result._sharding = self._device, self._sharding
        return result

    def block_until_ready(self) -> "ArrayImpl":
        """Wait for the value, and raise the error of a computation that failed."""
        if self._value is None:
            self._numpy()
        return self

    def is_ready(self) -> bool:
        """Whether the value can be read without waiting."""
        pending = getattr(self, "_pending", None)
        return pending is None or pending.done()

    def delete(self) -> None:
        """Give up the value. Any later use of this array is an error."""
        self._value = self._pending = self._buffer = None

    def is_deleted(self) -> bool:
        """Whether the array was deleted or donated."""
        return getattr(self, "_pending", None) is None and self._value is None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.aval.kind == "x":
            raise TypeError(f"An array of dtype {self.dtype} cannot become a NumPy array. Use random.key_data.")
        # Going through a read-only buffer means that the view cannot be made writable again.
        value = self._numpy()
        if value.nbytes:
            value = np.frombuffer(value.reshape(-1).view(np.uint8).data.toreadonly(), value.dtype).reshape(value.shape)
        return np.array(value, dtype, copy=copy)

    def __bool__(self) -> bool:
        check_truth(self)
        return bool(self._numpy())

    def __int__(self) -> int:
        check_scalar(self, "int")
        return int(self._numpy().item())

    def __float__(self) -> float:
        check_scalar(self, "float")
        return float(self._numpy().item())

    def __complex__(self) -> complex:
        check_scalar(self, "complex")
        return complex(self._numpy().item())

    def __index__(self) -> int:
        check_index(self)
        return operator.index(self._numpy().item())

    def __format__(self, spec: str) -> str:
        if self.aval.kind == "x":
            return repr(self)
        value = self._numpy()
        return format(value if value.ndim else value[()], spec)

    def __str__(self) -> str:
        return repr(self) if self.aval.kind == "x" else str(self._numpy())

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"Array({self.aval.str_short()}, deleted)"
        if self.aval.kind == "x":
            return self.dtype.format_array(self)
        details = f"dtype={self.dtype.name}{', weak_type=True' if self.weak_type else ''})"
        if self.size == 0:
            text = f"[], shape={self.shape}"
        else:
            text = np.array2string(self._numpy(), prefix="Array(", suffix=",", separator=", ")
        last_line = len(text) - text.rfind("\n") + 1
        fits = last_line + len(details) + 1 <= np.get_printoptions()["linewidth"]
        return f"Array({text},{' ' if fits else ' ' * 6}{details}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._numpy(), self.dtype, self.weak_type)

    def __copy__(self) -> "ArrayImpl":
        result = self._alias(self.aval)
        result._value = result._value.copy()
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "ArrayImpl":
        return self.__copy__()


def _unpickle(value: np.ndarray, dtype: DType, weak_type: bool) -> ArrayImpl:
    aval = ShapedArray(value.shape, dtypes.checked(dtype), weak_type)
    return ArrayImpl(aval, np.array(value, aval.storage, order="C"))


def _scalar_avals(x64: bool) -> dict[type, ShapedArray]:
    narrow = {int: dtypes.int32, float: dtypes.float32, complex: dtypes.complex64}
    types = dtypes.PYTHON_SCALARS if x64 else dtypes.PYTHON_SCALARS | narrow
    return {scalar: ShapedArray((), dtype, scalar is not bool) for scalar, dtype in types.items()}


SCALAR_AVALS = {False: _scalar_avals(False), True: _scalar_avals(True)}
# How to find the type of other objects, by exact class.
aval_handlers: dict[type, Callable[[Any], Any]] = {}


def typeof(x: Any) -> Any:
    """The abstract value of an array, a tracer or a scalar."""
    if isinstance(x, Array):
        return x.aval
    if (aval := SCALAR_AVALS[settings.jax_enable_x64].get(type(x))) is not None:
        return aval
    if isinstance(x, (np.ndarray, np.generic)):
        if isinstance(x, np.ndarray) and type(x).__name__ == "MaskedArray":
            raise ValueError("Masked arrays are not supported as inputs. Use `.filled()` to get a plain array.")
        return ShapedArray(x.shape, dtypes.checked(x.dtype))
    if type(x) in aval_handlers:
        return aval_handlers[type(x)](x)
    if isinstance(x, ShapeDtypeStruct):
        from cotan._core.sharding import NamedSharding, typed

        aval = ShapedArray(x.shape, dtypes.checked(x.dtype), x.weak_type)
        return typed(aval, x.sharding) if isinstance(x.sharding, NamedSharding) else aval
    if isinstance(x, (int, float, complex)):
        return ShapedArray((), *dtypes.dtype_and_weak(x))
    raise TypeError(
        with_user_line(f"Argument {x!r:.200} of type {type(x)} is not a valid JAX type. Pass an array or a number.")
    )


def is_array_like(x: Any) -> bool:
    """Whether `x` is an array, a tracer, a NumPy array or a number."""
    return isinstance(x, (Array, np.ndarray, np.number, np.bool_, int, float, complex, SymbolicSize)) or (
        isinstance(x, np.generic) and dtypes.kind(x.dtype) != "x"
    )


def to_array(x: ArrayLike) -> Any:
    """`x` as an `Array`. NumPy data is copied, since its owner may change it."""
    if isinstance(x, Array):
        return x
    aval = typeof(x)
    if type(x) in aval_handlers:
        return hooks.dim_as_value(x) if isinstance(x, SymbolicSize) else x
    if isinstance(x, ShapeDtypeStruct):
        raise TypeError(with_user_line(f"{x} describes an array but holds no data. Use it with eval_shape or lower."))
    if type(x) is int or type(x) is float:
        return scalar(x, aval)
    with np.errstate(all="ignore"):
        if aval.nbytes < _ALIGNED:
            return ArrayImpl(aval, np.array(x, aval.storage, order="C"))
        memory = np.empty(aval.nbytes + 64, np.uint8)
        value = np.ndarray(aval.shape, aval.storage, memory, -memory.ctypes.data % 64)
        np.copyto(value, x, "unsafe")
        return ArrayImpl(aval, value)


def scalar(value: Any, aval: ShapedArray) -> ArrayImpl:
    """A Python number as a 0-d array of the given type. Making it binds no primitive, so it stays a literal."""
    if type(value) is int and aval.kind in "iu":
        try:
            return ArrayImpl(aval, np.array(value, aval.storage))
        except OverflowError:
            raise OverflowError(
                with_user_line(
                    f"Python int {value} is too large to convert to {aval.dtype}. "
                    "Use a float or a wider dtype (64 bits need jax_enable_x64)."
                )
            ) from None
    if aval.kind == "f" and type(value) in (int, float) and (abs(value) < 6e4 or value in (math.inf, -math.inf)):
        return ArrayImpl(aval, np.array(float(value), aval.storage))
    if isinstance(value, SymbolicSize):
        return hooks.dim_as_value(value, aval)
    with np.errstate(all="ignore"):
        return ArrayImpl(aval, np.array(float(value) if type(value) is int else value).astype(aval.storage))


def scalar_like(x: ArrayLike, value: Any) -> ArrayImpl:
    """A weakly typed 0-d array of `x`'s dtype: the way to hand a number to a `lax` function."""
    dtype = typeof(x).dtype
    return scalar(value, ShapedArray((), dtype, dtype != dtypes.bool_))
