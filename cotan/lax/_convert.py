"""Changes of dtype: by value, by bits, and between complex numbers and their parts."""

import builtins
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes, hooks
from cotan._core.array import Array, ArrayImpl, to_array, typeof
from cotan._core.avals import ShapedArray
from cotan._core.primitive import quietly
from cotan._core.sizes import bint
from cotan._core.source import warn, with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike
from cotan.interpreters import ad, batching
from cotan.lax import _formula as F
from cotan.lax._builtin import Builtin
from cotan.lax._elementwise import ANY, COMPLEX, FLOAT, INEXACT, Elementwise, Linear, widen
from cotan.lax._formula import Term
from cotan.lax._ragged import convert_bounded

__all__ = [
    "bitcast_convert_type",
    "bitcast_convert_type_p",
    "complex",
    "complex_p",
    "conj",
    "conj_p",
    "convert_element_type",
    "convert_element_type_p",
    "dtype",
    "imag",
    "imag_p",
    "real",
    "real_p",
]


@functools.cache
def _integer_range(dtype: DType) -> tuple[int, int]:
    return int(dtypes.iinfo(dtype).min), int(dtypes.iinfo(dtype).max)


def _saturate(x: np.ndarray, new_dtype: DType) -> np.ndarray:
    """Floats as integers: toward zero, clipped to the type's range, and 0 for NaN."""
    least, most = _integer_range(new_dtype)
    low, beyond = float(least), float(most + 1)  # powers of two, so exact
    inside = (x >= low) & (x < beyond)
    whole = dtypes.wider(new_dtype) or new_dtype
    if np.count_nonzero(inside) == x.size:
        return x.astype(whole)
    result = np.where(inside, x, 0).astype(whole)
    result[x < low] = least
    result[x >= beyond] = most
    return result


def cast(x: np.ndarray, *, new_dtype: DType, **params: Any) -> np.ndarray:
    """A NumPy array's values in another dtype, by `convert_element_type`'s rules."""
    if x.dtype == new_dtype or isinstance(new_dtype, dtypes.ExtendedDType):
        return x
    kind = dtypes.kind(new_dtype)
    if kind == "0" or x.dtype == dtypes.float0:
        return np.zeros(x.shape, new_dtype)
    x = widen(x)
    if x.dtype.kind == "c" and kind not in "cb":
        x = x.real
    if x.dtype.kind == "f" and kind in "iu":
        x = _saturate(x, new_dtype)
    return x.astype(new_dtype)


class ConvertElementType(Elementwise):
    def abstract(self, x: ShapedArray, *, new_dtype: DType, weak_type: bool = False, **params: Any) -> Any:  # type: ignore[override]
        if x.dtype != new_dtype and "x" in (x.kind, dtypes.kind(new_dtype)):
            raise ValueError(f"Cannot convert_element_type from {x.dtype} to {new_dtype}.")
        return x.update(dtype=new_dtype, weak_type=weak_type)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], accuracy: Any = None, **params: Any) -> Any:
        out = self.bind(*primals, **params)
        if not dtypes.is_inexact(params["new_dtype"]):
            return out, ad.Zero.from_primal_value(out)
        return out, self.bind(*tangents, **params)

    def transpose(self, cotangent: Any, x: ad.UndefinedPrimal, **params: Any) -> list[Any]:
        if type(cotangent) is ad.Zero or typeof(cotangent).kind == "0":
            return [None]
        if x.aval.kind not in "fc" and typeof(cotangent).kind in "fc":  # An integer has no gradient.
            return [None]
        return [convert(cotangent, x.aval.dtype, x.aval.weak_type)]


convert_element_type_p = ConvertElementType("convert_element_type", [ANY], cast, widens=False)


def convert(x: Any, new_dtype: DType, weak_type: bool = False) -> Any:
    """`x` with exactly this dtype (an `np.dtype`, never narrowed) and weakness. Binds nothing if it has them already.

    Numbers and NumPy arrays are converted at once, from their full precision.
    """
    if not isinstance(x, Array):
        aval = typeof(x)
        if isinstance(x, (int, float, builtins.complex, np.ndarray, np.generic)) and dtypes.kind(new_dtype) != "x":
            return _from_host(x, ShapedArray(aval.shape, new_dtype, weak_type))
        x = to_array(x)
    aval = x.aval
    if aval.dtype == new_dtype and aval.weak_type == weak_type:
        return x
    if type(new_dtype) is bint or type(aval.dtype) is bint:
        return convert_bounded(x, new_dtype)
    if aval.kind == "c" and dtypes.kind(new_dtype) != "c":
        return convert((Term(x) != 0).value if new_dtype == dtypes.bool_ else real(x), new_dtype, weak_type)
    return convert_element_type_p.bind(x, new_dtype=new_dtype, weak_type=weak_type, sharding=None)


def _from_host(x: Any, aval: ShapedArray) -> ArrayImpl:
    value = np.array(x, order="C")
    if value.dtype == object:
        if aval.kind in "iu":
            raise OverflowError(with_user_line(f"Python int {x} is too large to convert to {aval.dtype}. Use a float."))
        value = np.array(float(x))
    return ArrayImpl(aval, np.asarray(quietly(cast, value, new_dtype=aval.dtype), order="C"))


def requested_dtype(new_dtype: DTypeLike, name: str) -> DType:
    """The dtype that a user's request gives, with a warning if it had to be narrowed."""
    if new_dtype is None:
        raise ValueError(with_user_line(f"{name}: dtype must be specified."))
    found = dtypes.checked(new_dtype)
    if found is not new_dtype and dtypes.kind(found) != "x" and not any(new_dtype is t for t in dtypes.PYTHON_SCALARS):
        if np.dtype(new_dtype).itemsize != found.itemsize:
            message = f"Explicitly requested dtype {np.dtype(new_dtype)} in {name} is not available, and will be "
            warn(f"{message}truncated to dtype {found}. Set jax_enable_x64 to have it.")
    return found


def convert_element_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """Convert each element to `new_dtype`. A float becomes an integer toward zero, saturating, with NaN as 0."""
    new_dtype = requested_dtype(new_dtype, "convert_element_type")
    if hasattr(operand, "__jax_array__"):
        operand = operand.__jax_array__()
    if typeof(operand).kind == "c" and dtypes.kind(new_dtype) != "c":
        message = "Casting complex values to real discards the imaginary part"
        warn(message, np.exceptions.ComplexWarning)
        operand = real(operand)
    return convert(operand, new_dtype)


def dtype(x: Any) -> DType:
    """The dtype that a value has as an array."""
    return dtypes.dtype_and_weak(x)[0]


def _storage(dtype: DType) -> np.dtype:
    return dtype.storage if isinstance(dtype, dtypes.ExtendedDType) else dtype


def _unsigned(bits: int) -> np.dtype:
    return np.dtype(f"uint{bits}")


class BitcastConvertType(Builtin):
    """Read the same bits as another dtype. A wider element is a last axis of narrower ones, least significant first.

    Between equal widths this is elementwise, and also turns an extended dtype into its storage and back. `expand` is
    for unequal widths.
    """

    differentiable = False

    def abstract(self, x: ShapedArray, *, new_dtype: DType) -> ShapedArray:
        if _storage(x.dtype) == _storage(new_dtype):
            return x.update(dtype=new_dtype, weak_type=False)
        if x.kind not in "iuf" or dtypes.kind(new_dtype) not in "iuf":
            raise TypeError(
                f"bitcast_convert_type works between integers and real floats, but got {x.dtype} and {new_dtype}."
            )
        old, new = dtypes.itemsize_bits(x.dtype), dtypes.itemsize_bits(new_dtype)
        if old == new:
            return x.update(dtype=new_dtype, weak_type=False)
        if old < new and x.shape[-1:] != (new // old,):
            raise ValueError(
                f"To bitcast {x.dtype} to {new_dtype}, the last axis must have size {new // old}; got shape {x.shape}."
            )
        return x.update(x.shape[:-1] if old < new else (*x.shape, old // new), new_dtype, False)

    def reference(self, x: np.ndarray, *, new_dtype: DType) -> np.ndarray:
        new_dtype = _storage(new_dtype)
        if x.dtype == new_dtype:
            return x
        old, new = dtypes.itemsize_bits(x.dtype), dtypes.itemsize_bits(new_dtype)
        if old == new >= 8:
            return x.view(new_dtype)
        words = x.view(f"u{x.itemsize}").astype(np.uint64) & np.uint64((1 << old) - 1)
        shifts = np.arange(0, max(old, new), min(old, new), dtype=np.uint64)
        if old < new:
            words = np.bitwise_or.reduce(words << shifts, axis=-1)
        elif old > new:
            words = (words[..., None] >> shifts) & np.uint64((1 << new) - 1)
        return np.asarray(words).astype(f"u{new_dtype.itemsize}").view(new_dtype)

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, new_dtype: DType) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        if dtypes.itemsize_bits(typeof(x).dtype) < dtypes.itemsize_bits(new_dtype):
            x, dim = batching.moveaxis(x, dim, 0), 0
        return self.bind(x, new_dtype=new_dtype), dim

    def expand(self, x: Any, *, new_dtype: DType) -> Any:
        shape, old, new = typeof(x).shape, dtypes.itemsize_bits(typeof(x).dtype), dtypes.itemsize_bits(new_dtype)
        if old == new:
            return self.bind(x, new_dtype=new_dtype)
        word = _unsigned(max(old, new, 8))
        words = Term(x).view(_unsigned(old)).astype(word)
        if old > new:
            shape = (*shape, old // new)
            words = Term(hooks.broadcast_in_dim(words.value, shape, tuple(range(len(shape) - 1))))
        last = len(shape) - 1
        places = np.arange(0, max(old, new), min(old, new)).astype(word)
        shifts = Term(hooks.broadcast_in_dim(_from_host(places, ShapedArray(places.shape, word)), shape, (last,)))
        words = words >> shifts if old > new else Term(hooks.reduce_sum((words << shifts).value, (last,)))
        return words.astype(_unsigned(new)).view(new_dtype).value


bitcast_convert_type_p = F.PRIMITIVES["bitcast_convert_type"] = BitcastConvertType("bitcast_convert_type")


def bitcast_convert_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """Read the bits of `operand` as `new_dtype`. A narrower type adds a last axis, and a wider one consumes it."""
    return bitcast_convert_type_p.bind(operand, new_dtype=requested_dtype(new_dtype, "bitcast_convert_type"))


def _pair(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # `x + 1j * y` would turn an infinite part into NaN.
    result = np.empty(np.broadcast_shapes(x.shape, y.shape), dtypes.to_complex(x.dtype))
    result.real, result.imag = x, y
    return result


def _complex_dtype(dtype: DType) -> DType:
    if dtype not in (dtypes.float32, dtypes.float64):
        raise TypeError(f"The parts of a complex number are float32 or float64, but got {dtype}.")
    return dtypes.to_complex(dtype)


def _as_real_part(x: Any, *unused: Any) -> Any:
    return F.make_complex(Term(x), 0).value


def _as_imaginary_part(x: Any, *unused: Any) -> Any:
    return F.make_complex(0, Term(x)).value


# Transposition pairs complex numbers without conjugating them, hence the minus signs.
real_p = Linear("real", [COMPLEX], np.real, lambda t, *_: real(t), transposes=[_as_real_part], result=dtypes.to_real)
imag_p = Linear(
    "imag",
    [COMPLEX],
    np.imag,
    lambda t, *_: imag(t),
    transposes=[lambda ct: _as_imaginary_part((-Term(ct)).value)],
    result=dtypes.to_real,
)
complex_p = Linear(
    "complex",
    [FLOAT, FLOAT],
    _pair,
    _as_real_part,
    _as_imaginary_part,
    transposes=[lambda ct, y: real(ct), lambda ct, x: (-Term(ct).imag).value],
    result=_complex_dtype,
)
conj_p = Linear(
    "conj",
    [COMPLEX],
    lambda x, **params: np.conj(x),
    lambda t, *_: conj(t),
    transposes=[lambda ct: conj(ct)],
    formula=lambda z, **params: F.make_complex(z.real, -z.imag),
)


def real(x: ArrayLike) -> Array:
    """The real part of complex numbers."""
    return real_p.bind(x)


def imag(x: ArrayLike) -> Array:
    """The imaginary part of complex numbers."""
    return imag_p.bind(x)


def complex(x: ArrayLike, y: ArrayLike) -> Array:
    """The complex numbers `x + iy`."""
    return complex_p.bind(x, y)


def conj(x: ArrayLike) -> Array:
    """The complex conjugate. Real floats become complex."""
    aval = typeof(x)
    if aval.kind in INEXACT:
        x = convert(x, _complex_dtype(dtypes.to_real(aval.dtype)), aval.weak_type)
    return conj_p.bind(x, input_dtype=typeof(x).dtype)
