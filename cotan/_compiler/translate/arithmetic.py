"""Rules for elementwise primitives and reductions, and the handling of narrow dtypes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._compiler import elements, sizes
from cotan._compiler.graph import Graph, Node, value_of
from cotan._compiler.kernel import Routine
from cotan._compiler.lower import lower_routine
from cotan._compiler.translate.walker import Parts, Walker, expansion, is_complex, is_empty, rule, shape_of
from cotan._core import dtypes
from cotan._core.array import ArrayImpl
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn
from cotan._core.staging import trace_closed
from cotan._core.typing import DType
from cotan.interpreters import mlir

_HALVES = ("bfloat16", "float16")
_ON_NUMBERS = "add sub mul div rem neg abs max min sqrt floor ceil fma eq ne lt le gt ge".split()
_ON_BITS = "and or xor not shift_left shift_right_logical shift_right_arithmetic population_count clz".split()
_ON_PARTS = ("add", "add_any", "sub", "neg")
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}
_INLINED = 4  # equations; a longer expansion is one node, so that the passes do not each go through it
_routines: dict[Any, Routine | None] = {}


def routine_of(name: str, jaxpr: ClosedJaxpr) -> Routine:
    walker = Walker()
    inputs = [walker.stored("input", aval, position) for position, aval in enumerate(jaxpr.in_avals)]
    return lower_routine(name, inputs, walker.walk(jaxpr, [(node,) for node in inputs])[0][0])


def wide_dtype(dtype: DType) -> DType:
    """The dtype that arithmetic on this one is done in."""
    return dtype if (wider := dtypes.wider(dtype)) is None else wider


@functools.cache
def _recoder(dtype: DType, decoding: bool) -> Routine:
    from cotan.lax._algorithms import narrow_dtypes

    function, given = (narrow_dtypes.decode, dtypes.uint8) if decoding else (narrow_dtypes.encode, wide_dtype(dtype))
    return routine_of(function.__name__, trace_closed(lambda x: [function(x, dtype)], [ShapedArray((), given)]))


def widen(w: Walker, x: Node, dtype: DType) -> Node:
    """The values that a narrow dtype's bits stand for."""
    if (wide := wide_dtype(dtype)) == dtype:
        return x
    if dtype.name in _HALVES and x.op == "const":
        return w.graph.const(float(np.uint16(x.attr).view(dtype)), "f32", x.shape)
    if dtype.name in _HALVES:
        return w.graph.apply("from_" + dtype.name, x, dtype="f32")
    return w.graph.apply("routine", x, dtype=elements.NATIVE[wide], attr=_recoder(dtype, True))


def narrow(w: Walker, x: Node, dtype: DType) -> Node:
    """Values of any element type as a dtype, or as the parts of a complex one."""
    wide = wide_dtype(dtype)
    if x.dtype[0] == "f" and wide != dtype and dtypes.is_integer(dtype):
        whole, limits = w.graph.convert(x, "i32"), dtypes.iinfo(dtype)
        whole = w.graph.apply("max", whole, w.graph.const(limits.min, "i32"))
        x = w.graph.apply("min", whole, w.graph.const(limits.max, "i32"))
    x = w.graph.convert(x, elements.held_as(wide))
    if wide == dtype:
        return x
    if dtype.name in _HALVES:
        return w.graph.apply("to_" + dtype.name, x, dtype="u16")
    return w.graph.apply("routine", x, dtype="u8", attr=_recoder(dtype, False))


def _widened(w: Walker, eqn: JaxprEqn, args: Sequence[Parts]) -> list[Node]:
    return [widen(w, x[0], atom.aval.dtype) for x, atom in zip(args, eqn.invars)]


def _folded(w: Walker, eqn: JaxprEqn, args: Sequence[Parts]) -> Parts | None:
    """The result of an elementwise primitive on constants."""
    if not all(x[0].op == "const" and len(x) == 1 and not is_empty(atom.aval) for x, atom in zip(args, eqn.invars)):
        return None
    if eqn.primitive.reference is None:
        return None
    scalars = []
    for (x,), atom in zip(args, eqn.invars):
        storage = atom.aval.storage
        value = np.frombuffer(x.attr.to_bytes(storage.itemsize, "little"), storage).reshape(())
        scalars.append(ArrayImpl(atom.aval.update(shape=()), value))
    result = w.constant(eqn.primitive.run(scalars, eqn.params))
    return tuple(w.graph.bits(part.attr, part.dtype, shape_of(eqn.outvars[0].aval)) for part in result)


@rule(*_ON_NUMBERS, *_ON_BITS, "add_any", "round")
def _native(w: Walker, eqn: JaxprEqn, *args: Parts) -> Parts | None:
    graph, name, aval = w.graph, eqn.primitive.name, eqn.outvars[0].aval
    op = "add" if name == "add_any" else name
    if name == "add_any":
        for zero, other in args, args[::-1]:
            if all(part.op == "const" and part.attr == 0 for part in zero) and other[0].shape == shape_of(aval):
                return other
    if len(args[0]) == 2:
        if eqn.invars[0].aval.kind == "x":
            halves = [graph.apply(op, *[graph.apply("bitcast", x, dtype="u64") for x in pair]) for pair in zip(*args)]
            return (graph.apply("and" if op == "eq" else "or", *halves),)
        return tuple(graph.apply(op, *parts) for parts in zip(*args)) if name in _ON_PARTS else None
    if (folded := _folded(w, eqn, args)) is not None:
        return folded
    if name in _ON_BITS and wide_dtype(aval.dtype) != aval.dtype:
        return (narrow(w, _on_few_bits(w, op, _widened(w, eqn, args), dtypes.itemsize_bits(aval.dtype)), aval.dtype),)
    values = _widened(w, eqn, args)
    if op == "round":
        op = "round_even" if eqn.params["rounding_method"] else "round_away"
    elif values[0].dtype == "bool":
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    elif op == "div" and values[1].dtype[0] == "f" and (divisor := value_of(values[1])) is not None:
        if abs(math.frexp(divisor)[0]) == 0.5 and 1e-30 < abs(divisor) < 1e30:
            op, values[1] = "mul", graph.const(1 / divisor, values[1].dtype, values[1].shape)
    return (narrow(w, graph.apply(op, *values), aval.dtype),)


def _on_few_bits(w: Walker, op: str, values: list[Node], bits: int) -> Node:
    """A bitwise operation on integers of 2 or 4 bits, which have been widened to 8."""
    graph, dtype = w.graph, values[0].dtype
    mask, spare = graph.const((1 << bits) - 1, dtype), graph.const(8 - bits, dtype)
    if op == "shift_right_arithmetic":
        first = graph.apply(op, graph.apply("shift_left", values[0], spare), spare)
        return graph.apply(op, first, graph.apply("and", values[1], mask))
    result = graph.apply(op, *[graph.apply("and", x, mask) for x in values])
    return graph.apply("sub", result, spare) if op == "clz" else result


def _small_power(graph: Graph, x: Node, exponent: float) -> Node:
    """A power whose exponent is a small multiple of a half, by multiplying."""
    factors = []
    if exponent % 1:
        # Unlike a square root, a power gives 0.0 for -0.0 and infinity for minus infinity.
        magnitude = graph.apply("abs", x)
        keeps_sign = graph.apply(
            "and", graph.apply("lt", x, graph.const(0, x.dtype)), graph.apply("gt", x, graph.const(-math.inf, x.dtype))
        )
        x = graph.apply("select", keeps_sign, x, magnitude)
        factors.append(graph.apply("sqrt", x))
    power = functools.reduce(functools.partial(graph.apply, "mul"), factors + [x] * int(abs(exponent)))
    return power if exponent > 0 else graph.apply("div", graph.const(1, x.dtype), power)


@rule("elementwise")
def _expanded_on_scalars(w: Walker, eqn: JaxprEqn, *args: Parts) -> Parts | None:
    primitive, aval = eqn.primitive, eqn.outvars[0].aval
    if primitive.multiple_results or primitive not in mlir.lowerings:
        return None
    if any(is_complex(x.aval) or is_empty(x.aval) for x in (*eqn.invars, *eqn.outvars)):
        return None
    if (folded := _folded(w, eqn, args)) is not None:
        return folded
    if primitive.name == "pow" and eqn.invars[1].aval.dtype in elements.NATIVE and aval.dtype in elements.NATIVE:
        exponent = value_of(args[1][0])
        if exponent and abs(exponent) <= 4 and exponent % 0.5 == 0:
            return (w.graph.broadcast(_small_power(w.graph, args[0][0], exponent), shape_of(aval)),)
    scalars = [ShapedArray((), x.aval.dtype) for x in eqn.invars]
    key = (mlir.lowerings[primitive], *scalars, *eqn.params.items())
    if key not in _routines:
        jaxpr = expansion(mlir.lowerings[primitive], eqn, scalars)
        _routines[key] = routine_of(primitive.name, jaxpr) if len(jaxpr.eqns) > _INLINED else None
    if _routines[key] is None:
        return None
    # A back end may have an instruction for `scale`, and otherwise uses the routine.
    op = "scale" if primitive.name == "scale" and aval.dtype in elements.NATIVE else "routine"
    return (w.graph.apply(op, *[x[0] for x in args], dtype=elements.held_as(aval.storage), attr=_routines[key]),)


@rule("libm")
def _libm(w: Walker, eqn: JaxprEqn, *args: Parts) -> Parts:
    values = _widened(w, eqn, args)
    result = w.graph.apply("libm", *values, dtype=values[1].dtype, attr=eqn.params["function"])
    return (narrow(w, result, eqn.outvars[0].aval.dtype),)


@rule("select_n")
def _select(w: Walker, eqn: JaxprEqn, which: Parts, *cases: Parts) -> Parts:
    graph, shape = w.graph, shape_of(eqn.outvars[0].aval)
    choice, result = widen(w, which[0], eqn.invars[0].aval.dtype), cases[0]
    for number, case in enumerate(cases[1 : elements.limits(choice.dtype)[1] + 1], 1):
        taken = choice if choice.dtype == "bool" else graph.apply("ge", choice, graph.const(number, choice.dtype))
        result = tuple(graph.apply("select", taken, new, old) for new, old in zip(case, result))
    return tuple(graph.broadcast(part, shape) for part in result)


@rule("convert_element_type")
def _convert(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    if old.dtype == new.dtype:
        return x
    if old.kind == "0":
        return w.zeros(new)
    if (folded := _folded(w, eqn, [x])) is not None:
        return folded
    parts = [narrow(w, widen(w, part, old.dtype), new.dtype) for part in x]
    if new.kind == "b" and len(parts) == 2:
        return (w.graph.apply("or", *parts),)
    return (*parts, *w.zeros(new))[: 1 + is_complex(new)]


@rule("bitcast_convert_type")
def _bitcast(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts | None:
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    if old.shape != new.shape:
        return None
    dtype = elements.held_as(new.storage)
    if x[0].dtype == dtype:
        return x
    return (
        w.graph.bits(x[0].attr, dtype, shape_of(new))
        if x[0].op == "const"
        else w.graph.apply("bitcast", *x, dtype=dtype),
    )


@rule("dim_as_value")
def _size(w: Walker, eqn: JaxprEqn) -> Parts:
    return (narrow(w, w.graph.const(sizes.of(eqn.params["dim"]), "i64"), eqn.outvars[0].aval.dtype),)


@rule("real", "imag")
def _part(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    return (x[eqn.primitive.name == "imag"],)


@rule("complex")
def _complex(w: Walker, eqn: JaxprEqn, real: Parts, imaginary: Parts) -> Parts:
    return tuple(w.graph.broadcast(part, shape_of(eqn.outvars[0].aval)) for part in real + imaginary)


@rule("stop_gradient", "copy")
def _unchanged(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    return x


@rule(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts | None:
    combine, dtype = _REDUCTIONS[eqn.primitive.name.removeprefix("reduce_")], eqn.outvars[0].aval.dtype
    if len(x) == 2 and combine != "add":
        return None
    if dtype == dtypes.bool_:
        combine = {"max": "or", "min": "and"}.get(combine, combine)
    return tuple(narrow(w, w.graph.reduce(widen(w, part, dtype), eqn.params["axes"], combine), dtype) for part in x)
