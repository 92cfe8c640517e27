"""Rules for contractions, convolutions and Fourier transforms."""

from typing import Any

from cotan import lax
from cotan._backends.xla import syntax
from cotan._backends.xla.writer import Value, Writer, rule
from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan._core.typing import Shape
from cotan.lax._dot import accumulation_dtype
from cotan.lax._typed import cast

# The operands that a device's matrix units take as they are, and the type that they add up in.
_MIXED = {("bfloat16", "float32"), ("int8", "int32")}


def _precision(precision: Any) -> str:
    if precision in (None, lax.DotAlgorithmPreset.DEFAULT):
        precision = (lax.Precision.DEFAULT,) * 2
    elif type(precision) is not tuple:  # an algorithm, for which the operands have been rounded
        precision = (lax.Precision.HIGHEST,) * 2
    return syntax.listed(syntax.choice("precision", x.name) for x in precision)


def _product(w: Writer, operation: str, out: ShapedArray, lhs: Value, rhs: Value, precision: Any, **rest: Any) -> Any:
    if not lhs.size or not rhs.size:
        return w.filled(out, 0)
    total = dtypes.int32 if out.kind == "b" else accumulation_dtype(lhs.dtype, rhs.dtype, out.dtype)
    if lhs.dtype != rhs.dtype or (lhs.dtype.name, total.name) not in _MIXED:
        lhs, rhs = cast(lhs, total), cast(rhs, total)
    result = w.op(operation, lhs, rhs, out=out.update(dtype=total), precision_config=_precision(precision), **rest)
    return cast(result, out.dtype)


@rule("dot_general")
def _dot_general(w: Writer, out: ShapedArray, lhs: Value, rhs: Value, *, dimension_numbers: Any, **params: Any) -> Any:
    summed, batch = dimension_numbers
    numbers = syntax.record(
        "dot",
        lhs_batching_dimensions=batch[0],
        rhs_batching_dimensions=batch[1],
        lhs_contracting_dimensions=summed[0],
        rhs_contracting_dimensions=summed[1],
    )
    return _product(w, "dot_general", out, lhs, rhs, params["precision"], dot_dimension_numbers=numbers)


def _axis_names(spec: Shape, letters: str) -> str:
    names = dict(zip(spec, [*letters, *range(len(spec) - 2)]))
    return syntax.listed(names[axis] for axis in range(len(spec)))


@rule("conv_general_dilated")
def _convolution(w: Writer, out: ShapedArray, lhs: Value, rhs: Value, *, dimension_numbers: Any, **params: Any) -> Any:
    if out.kind == "c":
        return None
    image, kernel, result = map(_axis_names, dimension_numbers, ("bf", "oi", "bf"))
    kept = "window_strides", "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count"
    return _product(
        w,
        "convolution",
        out,
        lhs,
        rhs,
        params["precision"],
        dimension_numbers=f"#stablehlo.conv<{image}x{kernel}->{result}>",
        padding=syntax.table(params["padding"], 2),
        **{name: params[name] for name in kept},
    )


@rule("fft")
def _fft(w: Writer, out: ShapedArray, x: Value, *, fft_type: int, fft_lengths: Shape) -> Any:
    if not x.size:
        return w.filled(out, 0)
    if len(fft_lengths) > 3:
        return None
    return w.op(
        "fft", x, out=out, fft_type=syntax.choice("fft_type", lax.FftType(fft_type).name), fft_length=fft_lengths
    )
