"""Making arrays of other things, and changing an array's dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes, hooks
from cotan._core.array import Array, ArrayImpl, to_array
from cotan._core.avals import ShapedArray
from cotan._core.placement import device_put, on_default_device
from cotan._core.primitive import quietly
from cotan._core.sharding import with_out_sharding
from cotan._core.source import warn, with_user_line
from cotan._core.staging import traced_scalar
from cotan._core.trace import Tracer, state
from cotan._core.typing import ArrayLike, DType, DTypeLike
from cotan.lax._convert import convert
from cotan.numpy._promotion import as_array, user_dtype

__all__ = ["array", "asarray", "astype", "copy", "frombuffer", "fromfile", "fromiter", "fromstring"]

_NUMBERS = frozenset(dtypes.PYTHON_SCALARS)


def placed(x: Array, device: Any) -> Array:
    """A new array as the user gets it, with the effect of a `device=` argument."""
    if device is not None:
        return device_put(x, device)
    return traced_scalar(on_default_device(x) if hooks.accelerators else x)


def _duplicate(x: Array) -> Array:
    if type(x) is ArrayImpl:
        return x.__copy__()
    return x if state.trace.staging else lax.copy_p.bind(x)


def _leaf(x: Any) -> Any:
    """Anything that is not a list or a tuple, as an `Array`, a number or NumPy data."""
    if isinstance(x, (Array, np.generic)) or type(x) in _NUMBERS:
        return x
    for number in (int, float, complex):
        if isinstance(x, number):  # an IntEnum, for one
            return number(x)  # type: ignore[arg-type]
    if x is None:
        raise ValueError(with_user_line("None is not a valid value for jnp.array. Use nan for a missing number."))
    if hasattr(x, "__jax_array__"):
        return x.__jax_array__()
    if getattr(x, "__cuda_array_interface__", None) is not None and not hasattr(x, "__array__"):
        raise TypeError(with_user_line(f"A {type(x).__name__} is in a GPU's memory. Copy it to the host first."))
    return np.asarray(x)


def _is_foreign(x: Any) -> bool:
    """Whether `x` is NumPy's objects, text or times, which only an explicit dtype makes numbers of."""
    return isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "OUSMm"


def _survey(nested: Sequence[Any], types: set[tuple[DType, bool]], opaque: list[Any]) -> Sequence[Any]:
    """A nested sequence with plain leaves. Notes their `types`, and as `opaque` those that NumPy cannot hold."""
    classes = set(map(type, nested))
    if classes <= _NUMBERS:
        types.update((dtypes.PYTHON_SCALARS[number], number is not bool) for number in classes)
        return nested
    plain = []
    for x in nested:
        if isinstance(x, (list, tuple)):
            plain.append(_survey(x, types, opaque))
            continue
        x = _leaf(x)
        if isinstance(x, Tracer) or (isinstance(x, Array) and (x.aval.kind == "x" or hooks.accelerators)):
            opaque.append(x)
        types.add((x.dtype, False) if _is_foreign(x) else dtypes.dtype_and_weak(x))
        plain.append(x)
    return plain


def _stack_nested(nested: Any, dtype: DType) -> Array:
    if not isinstance(nested, (list, tuple)):
        return convert(nested, dtype)
    return lax.stack([_stack_nested(x, dtype) for x in nested]) if nested else lax.full((0,), 0, dtype)


def _host_nested(nested: Any, dtype: DType) -> Any:
    if isinstance(nested, (list, tuple)):
        return nested if set(map(type, nested)) <= _NUMBERS else [_host_nested(x, dtype) for x in nested]
    # Going through NumPy data makes an array's cast saturate, as `astype` does, and binds no primitive.
    return convert(nested._numpy(), dtype)._numpy() if type(nested) is ArrayImpl else nested


def _from_python(data: Any, dtype: DType) -> Array:
    """Unlike a cast, this refuses a Python number that `dtype` cannot hold."""
    try:
        value = quietly(np.array, data, dtype, order="C")
    except (OverflowError, ValueError) as error:
        raise type(error)(with_user_line(f"Cannot make an array of {dtype}: {error}")) from None
    return ArrayImpl(ShapedArray(value.shape, dtype), value)


def _from_nested(nested: Sequence[Any], dtype: DType | None) -> Array:
    types: set[tuple[DType, bool]] = set()
    opaque: list[Any] = []
    plain = _survey(nested, types, opaque)
    if dtype is None:
        found = [(dtypes.checked(leaf), weak) for leaf, weak in types if leaf != np.object_]
        dtype = dtypes.join(*found)[0] if found else dtypes.checked(np.array(plain).dtype)
    return _stack_nested(plain, dtype) if opaque else _from_python(_host_nested(plain, dtype), dtype)


def _build(x: Any, dtype: DType | None) -> Array:
    if isinstance(x, (list, tuple)):
        return _from_nested(x, dtype)
    x = _leaf(x)
    if dtype is None:
        return to_array(x)
    if type(x) in (int, float) or _is_foreign(x):
        return _from_python(x, dtype)
    if isinstance(x, (np.ndarray, np.generic)) and not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    _warn_if_imaginary_lost(x, dtype)
    return convert(x, dtype)


def _warn_if_imaginary_lost(x: Any, dtype: DType) -> None:
    is_complex = x.aval.kind == "c" if isinstance(x, Array) else np.iscomplexobj(x)
    if is_complex and dtypes.kind(dtype) in "iuf":
        message = "Casting complex values to real discards the imaginary part"
        warn(message, np.exceptions.ComplexWarning)


def array(
    object: Any,
    dtype: DTypeLike = None,
    *args: Any,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """An array made from an array, a number, nested lists of those, or anything that NumPy can read."""
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding, array, object, dtype, *args, copy=copy, order=order, ndmin=ndmin, device=device
        )
    if args:
        copy, order, ndmin = args + (copy, order, ndmin)[len(args) :]
    if order not in ("K", "C", None):
        raise NotImplementedError(with_user_line(f"Arrays are always in row-major order; got order={order!r}."))
    result = _build(object, None if dtype is None else user_dtype("array", dtype))
    if ndmin > result.ndim:
        result = lax.broadcast_to_rank(result, ndmin)
    return placed(_duplicate(result) if copy and result is object else result, device)


def asarray(
    a: Any,
    dtype: DTypeLike = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """Like `array`, but an array that is already right is returned as it is."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, asarray, a, dtype, order, copy=copy, device=device)
    if dtype is None and device is None and not copy and isinstance(a, Array):
        return a
    return array(a, dtype, copy=bool(copy), order=order, device=device)


def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = False, device: Any = None) -> Array:
    """`x` converted to `dtype`. None means the default float type."""
    source = x if isinstance(x, (Array, np.ndarray)) else as_array("astype", x)
    result = _build(source, user_dtype("astype", float if dtype is None else dtype))
    return placed(_duplicate(result) if copy and result is x else result, device)


def copy(a: ArrayLike, order: str | None = None) -> Array:
    """A new array with the same contents, which survives the deletion or donation of `a`."""
    return array(as_array("copy", a), order=order)


def frombuffer(buffer: Any, dtype: DTypeLike = float, count: int = -1, offset: int = 0) -> Array:
    """A vector copied from the bytes of `buffer`."""
    return to_array(np.frombuffer(buffer, dtype, count, offset))


def fromstring(string: str, dtype: DTypeLike = float, count: int = -1, *, sep: str) -> Array:
    """A vector of the numbers written in `string`, with `sep` between them."""
    return to_array(np.fromstring(string, dtype, count, sep=sep))


def fromfile(*args: Any, **kwargs: Any) -> Array:
    """Always refuses, because a traced function would read the file once only. Use `asarray(np.fromfile(...))`."""
    raise NotImplementedError(with_user_line("jnp.fromfile cannot be traced. Use jnp.asarray(np.fromfile(...))."))


def fromiter(*args: Any, **kwargs: Any) -> Array:
    """Always refuses, because a traced function would use up the iterator. Use `asarray(np.fromiter(...))`."""
    raise NotImplementedError(with_user_line("jnp.fromiter cannot be traced. Use jnp.asarray(np.fromiter(...))."))
