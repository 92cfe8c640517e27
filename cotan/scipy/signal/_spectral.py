"""Spectra of overlapping segments of a signal, and the removal of trends."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.source import warn, with_user_line
from cotan._core.typing import ArrayLike, DType
from cotan.lax.linalg._matrix import cast, join, padded, stretch, where
from cotan.numpy._promotion import promote_dtypes_inexact, to_inexact_array
from cotan.scipy._arguments import check_option

Trend = bool | str | Callable[[Array], Array] | None
_EXTENSIONS: dict[str, dict[str, Any]] = {
    "zeros": {"mode": "constant"},
    "constant": {"mode": "edge"},
    "even": {"mode": "reflect"},
    "odd": {"mode": "reflect", "reflect_type": "odd"},
}


def _without_line(x: Array) -> Array:
    x = x - jnp.mean(x, -1, keepdims=True)
    if x.shape[-1] < 2:
        return x
    # A centred ramp is orthogonal to the constant, so the two can be projected out in turn.
    ramp = np.arange(x.shape[-1]) - (x.shape[-1] - 1) / 2
    unit = stretch(jnp.asarray(ramp / np.linalg.norm(ramp), x.dtype), x.shape)
    return x - unit * jnp.sum(x * unit, -1, keepdims=True)


def detrend(data: ArrayLike, axis: int = -1, type: str = "linear", bp: Any = 0, overwrite_data: None = None) -> Array:
    """Subtract the mean (`"constant"`), or the best straight line between each pair of the breakpoints `bp`."""
    if overwrite_data is not None:
        raise NotImplementedError(with_user_line("detrend cannot overwrite its data: arrays are immutable."))
    check_option("type", type, "linear", "constant")
    data = to_inexact_array("detrend", data)
    if type == "constant":
        return data - jnp.mean(data, axis, keepdims=True)
    data = jnp.moveaxis(data, axis, -1)
    ends = np.unique(np.r_[0, bp, data.shape[-1]]).astype(int).tolist()
    if ends[0] < 0 or ends[-1] > data.shape[-1]:
        raise ValueError(with_user_line(f"Breakpoints must lie between 0 and the length {data.shape[-1]}, got {bp}."))
    pieces = [_without_line(data[..., start:stop]) for start, stop in zip(ends, ends[1:])]
    return jnp.moveaxis(join(pieces or [data], -1), -1, axis)


def _window(window: Any, length: int | None, dtype: DType) -> Array:
    """A window that is given by its values, or by its name and parameters."""
    if not isinstance(window, (str, tuple)):
        values = jnp.asarray(window, dtype)
        if values.ndim != 1 or length not in (None, values.size):
            raise ValueError(
                with_user_line(f"The window must be a vector of length nperseg={length}, got shape {values.shape}.")
            )
        return values
    assert length is not None
    if window == "hann":  # the default, which should not wait for SciPy to load
        return jnp.asarray(np.sin(np.pi * np.arange(length) / length) ** 2 if length > 1 else np.ones(length), dtype)
    from scipy.signal import get_window

    return jnp.asarray(get_window(window, length), dtype)


class _Segments(NamedTuple):
    """How a signal is cut up."""

    window: Array
    step: int
    nfft: int

    def positions(self, count: int) -> Array:
        return jnp.arange(count)[:, None] * self.step + jnp.arange(self.window.size)[None, :]

    def spectra(self, x: Array, trend: Trend, onesided: bool, axis: int) -> Array:
        """The spectra of the segments of `x`'s last axis, as (..., segment, frequency). The signal was along `axis`."""
        frames = x[..., self.positions((x.shape[-1] - self.window.size) // self.step + 1)]
        if callable(trend):
            frames = jnp.moveaxis(trend(jnp.moveaxis(frames, -1, axis)), axis, -1)
        elif trend:
            frames = detrend(frames, type=str(trend))
        return (jnp.fft.rfft if onesided else jnp.fft.fft)(frames * stretch(self.window, frames.shape), self.nfft)

    def frequencies(self, fs: ArrayLike, onesided: bool) -> Array:
        dtype = dtypes.to_real(self.window.dtype)
        return (jnp.fft.rfftfreq if onesided else jnp.fft.fftfreq)(self.nfft, 1 / fs, dtype=dtype)


def _segments(window: Array, noverlap: int | None, nfft: int | None) -> _Segments:
    length = window.size
    noverlap = length // 2 if noverlap is None else operator.index(noverlap)
    nfft = length if nfft is None else operator.index(nfft)
    if not noverlap < length <= nfft or not length:
        raise ValueError(with_user_line(f"noverlap < nperseg <= nfft must hold, got {noverlap}, {length} and {nfft}."))
    return _Segments(window, length - noverlap, nfft)


def _segments_of(x: Array, window: Any, nperseg: int | None, noverlap: int | None, nfft: int | None) -> _Segments:
    available = x.shape[-1]
    if nperseg is not None and operator.index(nperseg) < 1:
        raise ValueError(with_user_line(f"nperseg must be a positive integer, got {nperseg}."))
    if isinstance(window, (str, tuple)):
        nperseg = 256 if nperseg is None else nperseg
        if nperseg > available:
            warn(f"nperseg={nperseg} is greater than input_length={available}, using nperseg={available}")
            nperseg = available
    values = _window(window, nperseg, x.dtype)
    if values.size > available:
        raise ValueError(
            with_user_line(f"A window of {values.size} points is longer than the signal, which has {available}.")
        )
    return _segments(values, noverlap, nfft)


def _is_onesided(x: Array, asked: bool) -> bool:
    if asked and x.aval.kind == "c":
        warn("Input data is complex, switching to return_onesided=False")
    return asked and x.aval.kind != "c"


def stft(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
) -> tuple[Array, Array, Array]:
    """The short-time Fourier transform: frequencies, times, and spectra with frequency along `axis` and time last.

    `boundary` extends the signal by half a segment at each end, and `padded` adds zeros to fill the last segment.
    """
    check_option("boundary", boundary, None, *_EXTENSIONS)
    x = to_inexact_array("stft", x)
    axis, real_dtype = canonicalize_axis(axis, x.ndim), dtypes.to_real(x.dtype)
    if not x.size:
        return jnp.zeros(x.shape, real_dtype), jnp.zeros(x.shape, real_dtype), cast(x, dtypes.to_complex(x.dtype))
    x = jnp.moveaxis(x, axis, -1)
    segments, onesided = _segments_of(x, window, nperseg, noverlap, nfft), _is_onesided(x, return_onesided)
    length, others = segments.window.size, [(0, 0)] * (x.ndim - 1)
    if boundary is not None:
        x = jnp.pad(x, [*others, (length // 2, length // 2)], **_EXTENSIONS[boundary])
    if padded:
        x = jnp.pad(x, [*others, (0, (length - x.shape[-1]) % segments.step % length)])
    spectra = segments.spectra(x, detrend, onesided, axis)
    spectra /= cast(lax.abs(jnp.sum(segments.window)), spectra.dtype)
    times = jnp.arange(spectra.shape[-2], dtype=real_dtype) * segments.step + (length / 2 if boundary is None else 0)
    return segments.frequencies(fs, onesided), times / fs, jnp.moveaxis(spectra, -1, axis)


def _median(powers: Array) -> Array:
    """The median over segments, corrected for its bias against the mean of a chi-squared variable."""
    if powers.aval.kind == "c":
        return lax.complex(_median(powers.real), _median(powers.imag))
    terms = 2 * ((powers.shape[-2] - 1) // 2) + 1
    return jnp.median(powers, -2) / math.fsum((-1) ** k / (k + 1) for k in range(terms))


def csd(
    x: ArrayLike,
    y: ArrayLike | None,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """Frequencies, and the cross spectral density by Welch's method. With `y=None`, the real power density of `x`."""
    check_option("scaling", scaling, "density", "spectrum")
    check_option("average", average, "mean", "median")
    signals = promote_dtypes_inexact(*([x] if y is None else [x, y]), name="csd")
    axis = canonicalize_axis(axis, signals[0].ndim)
    if signals[0].ndim != signals[-1].ndim:
        raise ValueError(with_user_line(f"csd needs signals of one rank, got shapes {[s.shape for s in signals]}."))
    signals = [jnp.moveaxis(signal, axis, -1) for signal in signals]
    lengths, batch = [s.shape[-1] for s in signals], jnp.broadcast_shapes(*[s.shape[:-1] for s in signals])
    if not all(signal.size for signal in signals):
        nothing = jnp.moveaxis(jnp.zeros((*batch, min(lengths)), dtypes.to_real(signals[0].dtype)), -1, axis)
        return nothing, nothing if y is None else cast(nothing, dtypes.to_complex(nothing.dtype))
    signals = [padded(signal, -1, 0, max(lengths) - signal.shape[-1]) for signal in signals]
    segments = _segments_of(signals[0], window, nperseg, noverlap, nfft)
    onesided = _is_onesided(signals[0], return_onesided)
    first, *second = [segments.spectra(signal, detrend, onesided, axis) for signal in signals]
    powers = jnp.conj(first) * second[0] if second else first.real**2 + first.imag**2
    powers = jnp.mean(powers, -2) if average == "mean" else _median(powers)
    energy = (
        fs * jnp.sum(lax.abs(segments.window) ** 2) if scaling == "density" else lax.abs(jnp.sum(segments.window)) ** 2
    )
    if onesided:
        k = jnp.arange(powers.shape[-1])
        powers = where((k > 0) & (2 * k < segments.nfft), 2 * powers, powers)
    return segments.frequencies(fs, onesided), jnp.moveaxis(powers / cast(energy, powers.dtype), -1, axis)


def welch(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """Frequencies, and the power spectral density as an average over windowed segments."""
    return csd(x, None, fs, window, nperseg, noverlap, nfft, detrend, return_onesided, scaling, axis, average)


def istft(
    Zxx: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    input_onesided: bool = True,
    boundary: bool = True,
    time_axis: int = -1,
    freq_axis: int = -2,
) -> tuple[Array, Array]:
    """Times, and the signal whose `stft` is nearest to `Zxx`."""
    z = to_inexact_array("istft", Zxx)
    if z.ndim >= 2:
        time_axis, freq_axis = canonicalize_axis(time_axis, z.ndim), canonicalize_axis(freq_axis, z.ndim)
    if z.ndim < 2 or time_axis == freq_axis:
        raise ValueError(
            with_user_line(f"istft needs an axis of times and another of frequencies, got shape {z.shape}.")
        )
    z = jnp.moveaxis(z, (time_axis, freq_axis), (-2, -1))
    implied = 2 * (z.shape[-1] - 1) if input_onesided else z.shape[-1]
    length = implied if nperseg is None else operator.index(nperseg)
    if length < 1:
        raise ValueError(with_user_line(f"nperseg must be a positive integer, got {length}."))
    if nfft is None:
        nfft = implied + (input_onesided and length == implied + 1)
    frames = (jnp.fft.irfft if input_onesided else jnp.fft.ifft)(z, nfft)[..., :length]
    segments = _segments(_window(window, length, frames.dtype), noverlap, nfft)
    positions, total = segments.positions(z.shape[-2]), length + (z.shape[-2] - 1) * segments.step
    frames *= stretch(segments.window * jnp.sum(segments.window), frames.shape)
    x = jnp.zeros((*z.shape[:-2], total), frames.dtype).at[..., positions].add(frames)
    weights = (
        jnp.zeros(total, frames.real.dtype).at[positions].add(stretch(lax.abs(segments.window) ** 2, positions.shape))
    )
    x /= stretch(cast(where(weights > 1e-10, weights, 1), x.dtype), x.shape)
    if boundary:
        x = x[..., length // 2 : total - length // 2]
    times = jnp.arange(x.shape[-1], dtype=weights.dtype) / fs
    return times, x if time_axis == z.ndim - 1 else jnp.moveaxis(x, -1, time_axis - (freq_axis < time_axis))
