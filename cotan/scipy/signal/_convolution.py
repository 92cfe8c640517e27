"""Convolution and correlation in any number of dimensions."""

from collections.abc import Sequence
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._algorithms.fourier import fast_length
from cotan.lax.linalg._matrix import conj, part
from cotan.numpy._promotion import as_array, promote_dtypes_inexact
from cotan.scipy._arguments import check_option


def _operands(name: str, in1: ArrayLike, in2: ArrayLike, mode: str) -> list[Array]:
    check_option("mode", mode, "full", "same", "valid")
    x, y = promote_dtypes_inexact(in1, in2, name=name)
    if x.ndim != y.ndim or not x.size * y.size:
        raise ValueError(
            with_user_line(f"{name} needs arrays of one rank that are not empty, got {x.shape} and {y.shape}.")
        )
    return [x, y]


def _kept(m: int, n: int, mode: str) -> tuple[int, int]:
    """The range of the full convolution of lengths `m` and `n` that a mode keeps."""
    length = {"full": m + n - 1, "same": m, "valid": abs(m - n) + 1}[mode]
    start = (m + n - 1 - length) // 2
    return start, start + length


def _check_nested(x: Array, y: Array, axes: Sequence[int]) -> None:
    differences = [x.shape[axis] - y.shape[axis] for axis in axes]
    if min(differences, default=0) < 0 < max(differences, default=0):
        raise ValueError(
            with_user_line(
                f"One input must be at least as large as the other on every axis, got {x.shape} and {y.shape}. "
                "Only the FFT method, in the 'full' and 'same' modes, takes others."
            )
        )


def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Sequence[int] | int | None = None) -> Array:
    """`convolve` by Fourier transforms, along `axes` only if they are given; other axes broadcast."""
    x, y = _operands("fftconvolve", in1, in2, mode)
    axes = range(x.ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    axes = [canonicalize_axis(axis, x.ndim) for axis in axes]
    if any(m != n and 1 not in (m, n) for axis, (m, n) in enumerate(zip(x.shape, y.shape)) if axis not in axes):
        raise ValueError(with_user_line(f"Shapes {x.shape} and {y.shape} must broadcast outside axes {axes}."))
    # Along an axis of length one, a convolution is a product.
    long_axes = [axis for axis in axes if 1 not in (x.shape[axis], y.shape[axis])]
    if mode == "valid":
        _check_nested(x, y, long_axes)
    lengths = [fast_length(x.shape[axis] + y.shape[axis] - 1) for axis in long_axes]
    forward, backward = (jnp.fft.fftn, jnp.fft.ifftn) if x.aval.kind == "c" else (jnp.fft.rfftn, jnp.fft.irfftn)
    out = backward(forward(x, lengths, long_axes) * forward(y, lengths, long_axes), lengths, long_axes)
    for axis in axes:
        out = part(out, axis, *_kept(x.shape[axis], y.shape[axis], mode))
    return out


def _direct(x: Array, y: Array, mode: str, precision: Any) -> Array:
    axes = tuple(range(x.ndim))
    _check_nested(x, y, axes)
    if not axes:
        return x * y
    ranges = [_kept(m, n, mode) for m, n in zip(x.shape, y.shape)]
    if x.size < y.size:
        x, y = y, x
    padding = [(n - 1 - start, stop - m) for m, n, (start, stop) in zip(x.shape, y.shape, ranges)]
    signal, kernel = lax.expand_dims(x, (0, 1)), lax.expand_dims(lax.rev(y, axes), (0, 1))
    return lax.squeeze(lax.conv_general_dilated(signal, kernel, (1,) * x.ndim, padding, precision=precision), (0, 1))


def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None) -> Array:
    """The convolution of two arrays: all of it, the middle that is the `"same"` size as `in1`, or the `"valid"` part.

    `method` is `"fft"`, or `"direct"`, which `"auto"` also means.
    """
    check_option("method", method, "auto", "direct", "fft")
    if method == "fft":
        return fftconvolve(in1, in2, mode)
    x, y = _operands("convolve", in1, in2, mode)
    return _direct(x, y, mode, precision)


def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None) -> Array:
    """The cross-correlation: `convolve` with `in2` reversed and conjugated."""
    return convolve(in1, conj(jnp.flip(as_array("correlate", in2))), mode, method, precision)


def _images(name: str, in1: ArrayLike, in2: ArrayLike, mode: str, boundary: str, fillvalue: float) -> list[Array]:
    if boundary != "fill" or fillvalue != 0:
        raise NotImplementedError(with_user_line(f"{name} fills with zeros only. Pad the input, and use mode='valid'."))
    x, y = _operands(name, in1, in2, mode)
    if x.ndim != 2:
        raise ValueError(with_user_line(f"{name} takes arrays with two axes, got shapes {x.shape} and {y.shape}."))
    return [x, y]


def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Array:
    """`convolve` for two matrices."""
    x, y = _images("convolve2d", in1, in2, mode, boundary, fillvalue)
    return _direct(x, y, mode, precision)


def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Array:
    """`correlate` for two matrices, except that `"same"` starts one later along an axis where `in2` has even length."""
    x, y = _images("correlate2d", in1, in2, mode, boundary, fillvalue)
    out = jnp.flip(_direct(jnp.flip(x), conj(y), mode, precision))
    # SciPy swaps the inputs in this case, and so conjugates the other one.
    return conj(out) if mode == "valid" and x.size < y.size else out
