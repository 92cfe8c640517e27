"""Rules for elementwise primitives. Where StableHLO leaves a case to the device, they spell out Cotan's answer."""

import functools
import math
from typing import Any

from cotan._backends.xla import syntax
from cotan._backends.xla.writer import RULES, Value, Writer, rule
from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan._core.primitive import quietly
from cotan.lax import _convert
from cotan.lax import _formula as F
from cotan.lax._formula import Term, where
from cotan.lax._typed import cast

_SAME_NAME = "abs and or xor not floor ceil sqrt rsqrt cbrt log tan tanh logistic atan2 is_finite".split()
_OPERATIONS = {name: name for name in _SAME_NAME} | {
    "mul": "multiply",
    "neg": "negate",
    "max": "maximum",
    "min": "minimum",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "real": "real",
    "imag": "imag",
    "complex": "complex",
}
# For complex numbers, the others are expanded into operations on the parts.
_ON_COMPLEX = ("add", "subtract", "multiply", "negate", "real", "imag")
_ON_BITS = {name: name for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")}
_ON_BITS |= {"population_count": "popcnt", "clz": "count_leading_zeros"}


def widened(x: Any) -> Any:
    """`x` in a dtype that every device computes in: not one of the floats of 8 bits or the integers of fewer."""
    return cast(x, dtypes.wider(x.dtype)) if x.aval.kind in "iuf" and dtypes.is_small(x.dtype) else x


def _apply(operation: str, w: Writer, out: ShapedArray, *args: Any, **unused: Any) -> Any:
    if args[0].aval.kind == "c" and operation not in _ON_COMPLEX:
        return None
    operands = [w.broadcast(widened(x), out.shape) for x in args]
    wide = out.update(dtype=operands[0].dtype) if out.dtype == args[0].dtype else out
    return cast(w.op(operation, *operands, out=wide), out.dtype)


RULES.update({name: functools.partial(_apply, operation) for name, operation in _OPERATIONS.items()})


def _hidden(w: Writer, x: Value) -> Value:
    """A constant that XLA cannot see, and so cannot use to rearrange floating-point arithmetic."""
    aval = x.aval.update(shape=())
    return w.op("optimization_barrier", w.filled(aval, x.known), out=aval)


def _sum(operation: str, w: Writer, out: ShapedArray, *args: Value) -> Any:
    def rounds(x: Value) -> bool:
        """Whether this is a constant so large that adding it and taking it off is meant to round."""
        return x.known is not None and 2.0 ** dtypes.finfo(x.dtype).nmant <= abs(float(x.known)) < math.inf

    return _apply(operation, w, out, *[_hidden(w, x) if out.kind == "f" and rounds(x) else x for x in args])


RULES.update(add=functools.partial(_sum, "add"), sub=functools.partial(_sum, "subtract"))
RULES["add_any"] = RULES["add"]


def _integer_division(operation: str, w: Writer, out: ShapedArray, x: Value, y: Value) -> Any:
    if y.known is not None and y.known > 0:
        return _apply(operation, w, out, x, y)
    a, b = Term(x), Term(y)
    # The least integer divided by -1 overflows, so that divisor is set aside too.
    negates = b == -1 if out.kind == "i" else b != b
    result = Term(_apply(operation, w, out, x, where((b == 0) | negates, 1, b).value))
    if operation == "remainder":
        return where(b == 0, a, result).value
    return where(b == 0, ~a.like(0), where(negates, -a, result)).value


@rule("div")
def _divide(w: Writer, out: ShapedArray, x: Value, y: Value) -> Any:
    if out.kind in "iu":
        return _integer_division("divide", w, out, x, y)
    if out.kind == "f" and (y.known is None or abs(math.frexp(float(y.known))[0]) != 0.5):
        # XLA would multiply by the rounded reciprocal of a divisor that repeats, and 49 / 49 would not be 1.
        y = where(Term(x) != Term(x), Term(x), Term(y)).value
    return _apply("divide", w, out, x, y)


@rule("rem")
def _remainder(w: Writer, out: ShapedArray, x: Value, y: Value) -> Any:
    return (_integer_division if out.kind in "iu" else _apply)("remainder", w, out, x, y)


@rule("round")
def _round(w: Writer, out: ShapedArray, x: Value, *, rounding_method: int) -> Any:
    return _apply("round_nearest_even" if rounding_method else "round_nearest_afz", w, out, x)


@rule("sign")
def _sign(w: Writer, out: ShapedArray, x: Value) -> Any:
    return None if out.kind == "u" else _apply("sign", w, out, x)


@rule("pow")
def _power(w: Writer, out: ShapedArray, x: Value, y: Value) -> Any:
    if out.kind == "c" or y.aval.kind == "f":
        return _apply("power", w, out, x, y)
    # As a float, a large exponent may no longer be odd.
    base, exponent = Term(cast(x, dtypes.wider(out.dtype) or out.dtype)), Term(widened(y))
    size = F.power(abs(base), exponent.astype(base.dtype))
    return cast(where((exponent & 1) != 0, F.copysign(size, base), size).value, out.dtype)


@rule("exp2")
def _power_of_two(w: Writer, out: ShapedArray, x: Value, **params: Any) -> Any:
    return None if out.kind == "c" else F.power(2, Term(x)).value


@rule("fma")
def _multiply_add(w: Writer, out: ShapedArray, *args: Value) -> Any:
    """StableHLO has no fused operation, so where a formula may rely on it the product is made from exact pieces."""
    a, b, c = (Term(cast(x, dtypes.wider(x.dtype) or x.dtype)) for x in args)
    plain = a * b + c
    is_polynomial_step = args[2].known is not None and abs(float(args[2].known)) != 1
    if is_polynomial_step or plain.dtype != out.dtype:
        return cast(plain.value, out.dtype)

    def halves(x: Term) -> tuple[Term, Term]:
        bits = {"exponent_bits": f"{x.info.nexp} : i32", "mantissa_bits": f"{(x.info.nmant - 1) // 2} : i32"}
        high = Term(w.op("reduce_precision", x.value, out=x.value.aval, **bits))
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    careful = (a_high * b_high + c) + ((a_high * b_low + a_low * b_high) + a_low * b_low)
    return where(F.is_finite(careful) & ((careful != 0) | (plain != 0)), careful, plain).value


@rule("libm")
def _rare_case(w: Writer, out: ShapedArray, needed: Value, otherwise: Value, *args: Value, function: str) -> Any:
    return where(Term(needed), F.apply(function, *map(Term, args)), Term(otherwise)).value


def _on_bits(name: str, w: Writer, out: ShapedArray, *args: Value) -> Any:
    spare = 8 - dtypes.itemsize_bits(out.dtype)
    if spare <= 0:
        return _apply(_ON_BITS[name], w, out, *args)
    terms = [Term(widened(x)) & (255 >> spare) for x in args]
    if name == "shift_right_arithmetic":
        terms[0] = F.apply(name, terms[0] << spare, spare)
    result = F.apply(name, *terms)
    return cast((result - spare if name == "clz" else result).value, out.dtype)


RULES.update({name: functools.partial(_on_bits, name) for name in _ON_BITS})


def compare(w: Writer, direction: str, x: Any, y: Any, total: bool = False) -> Value:
    """Compare arrays of one shape. A `total` order has -NaN < -inf < -0 < 0 < inf < NaN."""
    x, y = widened(x), widened(y)
    attributes = {"comparison_direction": syntax.choice("comparison_direction", direction)}
    if total and x.aval.kind == "f":
        attributes["compare_type"] = syntax.choice("comparison_type", "TOTALORDER")
    return w.op("compare", x, y, out=ShapedArray(x.shape, dtypes.bool_), **attributes)


def _comparison(name: str, w: Writer, out: ShapedArray, x: Value, y: Value) -> Any:
    if x.aval.kind == "x" and x.aval.storage.kind == "c":  # keys of four words, whose bits may be those of NaN
        a, b = (Term(key.retyped(key.aval.update(dtype=key.aval.storage))) for key in (x, y))
        same = (a.real.bits == b.real.bits) & (a.imag.bits == b.imag.bits)
        return (same if name == "eq" else ~same).value
    return compare(w, name[:2].upper(), w.broadcast(x, out.shape), w.broadcast(y, out.shape), name.endswith("_to"))


RULES.update({name: functools.partial(_comparison, name) for name in "eq ne lt le gt ge eq_to lt_to le_to".split()})


@rule("select_n")
def _select(w: Writer, out: ShapedArray, which: Value, *cases: Value) -> Any:
    index, result = Term(widened(which)), w.broadcast(cases[0], out.shape)
    highest = 1 if index.kind == "b" else int(dtypes.iinfo(index.dtype).max)
    for number, case in enumerate(cases[1 : highest + 1], 1):
        taken = which if index.kind == "b" else (index >= number).value
        result = w.op("select", w.broadcast(taken, out.shape), w.broadcast(case, out.shape), result, out=out)
    return result


def _saturated(w: Writer, out: ShapedArray, x: Term) -> Any:
    """Floats as integers: clipped to the type's range, and 0 for NaN."""
    limits, wide = dtypes.iinfo(out.dtype), out.update(dtype=dtypes.wider(out.dtype) or out.dtype)
    whole = Term(w.op("convert", x.value, out=wide))
    whole = where(
        x >= float(int(limits.max) + 1), int(limits.max), where(x <= float(limits.min), int(limits.min), whole)
    )
    return cast(where(x != x, 0, whole).value, out.dtype)


@rule("convert_element_type")
def _convert_element_type(w: Writer, out: ShapedArray, x: Value, **params: Any) -> Any:
    old = x.aval
    if old.dtype == out.dtype:
        return x
    if old.kind == "0":
        return w.filled(out, 0)
    if x.known is not None:
        return w.filled(out, quietly(_convert.cast, x.known, new_dtype=out.dtype))
    if out.kind == "b":
        return (Term(widened(x)) != 0).value
    if old.kind == "c" and out.kind != "c":
        return cast(Term(x).real.value, out.dtype)
    if old.kind == "f" and out.kind in "iu":
        return _saturated(w, out, Term(cast(x, dtypes.wider(old.dtype) or old.dtype)))
    # A small type is converted only to and from the type that stands in for it.
    for dtype, other in (old.dtype, out.dtype), (out.dtype, old.dtype):
        if dtypes.is_small(dtype) and other != dtypes.wider(dtype):
            return cast(cast(x, dtypes.wider(dtype)), out.dtype)
    return w.op("convert", x, out=out)


@rule("bitcast_convert_type")
def _bitcast(w: Writer, out: ShapedArray, x: Value, **params: Any) -> Any:
    if x.aval.storage == out.storage:
        return x.retyped(out)
    # Shifts do for a change of width: a TPU holds a 64-bit integer as two words, and cannot reinterpret it.
    return w.op("bitcast_convert", x, out=out) if x.shape == out.shape else None


@rule("clamp")
def _clamp(w: Writer, out: ShapedArray, *args: Value) -> Any:
    return _apply("clamp", w, out, *args) if out.kind in "iu" else None


@rule("optimization_barrier")
def _barrier(w: Writer, out: list[ShapedArray], *args: Value) -> Any:
    return w.op("optimization_barrier", *args, out=out)
