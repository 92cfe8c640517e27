"""Convolution and correlation of vectors."""

from typing import Any

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.lax._typed import cast
from cotan.numpy._promotion import as_arrays, promote_dtypes_inexact

__all__ = ["convolve", "correlate"]


def _operands(name: str, a: ArrayLike, v: ArrayLike, mode: str, preferred: DTypeLike) -> list[Array]:
    arrays = as_arrays(name, a, v)
    if any(x.ndim != 1 or not x.size for x in arrays):
        raise ValueError(with_user_line(f"{name} needs two non-empty vectors, got shapes {[x.shape for x in arrays]}."))
    if mode not in ("full", "same", "valid"):
        raise ValueError(with_user_line(f"The mode of {name} must be 'full', 'same' or 'valid', got {mode!r}."))
    if preferred is None:
        return promote_dtypes_inexact(*arrays, name=name)
    return [cast(x, dtypes.checked(preferred)) for x in arrays]


def _slide(signal: Array, kernel: Array, mode: str, precision: Any) -> Array:
    width = kernel.size
    padding = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}[mode]
    lhs, rhs = (lax.reshape(x, (1, 1, x.size)) for x in (signal, kernel))
    return lax.squeeze(lax.conv_general_dilated(lhs, rhs, (1,), [padding], precision=precision), (0, 1))


def convolve(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "full",
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """The convolution of two vectors: all of it, as much as the longer one ("same"), or where they overlap fully."""
    longer, shorter = sorted(_operands("convolve", a, v, mode, preferred_element_type), key=lambda x: -x.size)
    return _slide(longer, lax.rev(shorter, (0,)), mode, precision)


def correlate(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "valid",
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """`sum(a[n + k] * conj(v[n]))` for each shift `k`. The modes are those of `convolve`."""
    x, y = _operands("correlate", a, v, mode, preferred_element_type)
    y = lax.conj(y) if y.aval.kind == "c" else y
    return _slide(x, y, mode, precision) if x.size >= y.size else lax.rev(_slide(y, x, mode, precision), (0,))
