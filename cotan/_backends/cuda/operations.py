"""The elementwise operations that a GPU does differently. The rest are the CPU's, so both give the same bits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._backends.cpu import operations
from cotan._backends.cpu.ir import TYPES, Function
from cotan._backends.cpu.operations import Value
from cotan._backends.cuda.angles import of_huge_angle
from cotan._compiler import elements
from cotan._compiler.translate.arithmetic import routine_of
from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan._core.primitive import quietly
from cotan._core.staging import trace_closed

_HALVES = {"bfloat16": "bfloat", "float16": "half"}
# The GPU's own remainder is `x - trunc(x / y) * y`, which is wrong for large quotients. This is long division.
_REMAINDER = """define internal double @remainder_of(double %x, double %y) nounwind noinline {
entry:
  %size = call double @llvm.fabs(double %x)
  %divisor = call double @llvm.fabs(double %y)
  %finite = fcmp olt double %size, 0x7FF0000000000000
  %nonzero = fcmp ogt double %divisor, 0.0
  %defined = and i1 %finite, %nonzero
  br i1 %defined, label %grow, label %undefined
undefined:
  ret double 0x7FF8000000000000
grow:
  %multiple = phi double [%divisor, %entry], [%doubled, %grow]
  %doubled = fmul double %multiple, 2.0
  %fits = fcmp ole double %doubled, %size
  br i1 %fits, label %grow, label %subtract
subtract:
  %part = phi double [%multiple, %grow], [%half, %subtract]
  %rest = phi double [%size, %grow], [%left, %subtract]
  %enough = fcmp oge double %rest, %part
  %less = fsub double %rest, %part
  %left = select i1 %enough, double %less, double %rest
  %half = fmul double %part, 0.5
  %more = fcmp ogt double %part, %divisor
  br i1 %more, label %subtract, label %done
done:
  %result = call double @llvm.copysign(double %left, double %x)
  ret double %result
}
"""


def _is_exact(literal: str, dtype: str) -> bool:
    """Whether a float constant is one that a narrower dtype has too."""
    value = np.array(elements.from_bits(int(literal, 16), "f64"))
    return bool(quietly(value.astype, dtype) == value)


@functools.cache
def _huge_angle_function(name: str) -> str:
    routine = routine_of(name, trace_closed(lambda x: [of_huge_angle(name, x)], [ShapedArray((), dtypes.float64)]))
    f = Function()
    result = Operations(f, {}).apply("routine", "f64", [Value("%x", "f64")], routine)
    body = f.body(f"ret double {result.text}")
    return f"define internal double @huge_{name}(double %x) nounwind noinline {{\n{body}\n}}\n"


class Operations(operations.Operations):
    """Emits scalars into one function. `helpers` gathers, by name, the definitions of the functions that it calls."""

    def __init__(self, f: Function, helpers: dict[str, str]) -> None:
        self.f, self.helpers, self.lanes = f, helpers, 1
        self._origins: dict[str, tuple[str, Sequence[Value]]] = {}

    def apply(self, name: str, dtype: str, args: Sequence[Value], attr: Any = None) -> Value:
        if name.startswith("to_") and (native := self._in_halves(name[3:], args[0])) is not None:
            return Value(native, dtype)
        result = super().apply(name, dtype, args, attr)
        self._origins.setdefault(result.text, (name, args))
        return result

    def _in_halves(self, dtype: str, x: Value) -> str | None:
        """A sum or a product of 16-bit floats as one instruction. Rounding it first to float32 would change nothing."""
        (name, args), kind, operands = self._origins.get(x.text, ("", ())), _HALVES[dtype], []
        for arg in args if name in ("add", "sub", "mul") else ():
            origin, given = self._origins.get(arg.text, ("", ()))
            if origin == f"from_{dtype}":
                operands.append(self.f(f"bitcast i16 {given[0].text} to {kind}"))
            elif origin == "const" and _is_exact(arg.text, dtype):
                operands.append(arg.text)
        if len(operands) < 2:
            return None
        return self.f(f"bitcast {kind} {self.f(f'f{name} {kind} {operands[0]}, {operands[1]}')} to i16")

    _routine = _scale = operations.Operations._inline

    def _in_double(self, name: str, define: Callable[[], str], dtype: str, *args: str) -> str:
        self.helpers[name] = define()
        listed = ", ".join(f"double {x if dtype == 'f64' else self.cast('fpext', x, dtype, 'f64')}" for x in args)
        result = self.f(f"call double @{name}({listed})")
        return result if dtype == "f64" else self.cast("fptrunc", result, "f64", dtype)

    def _on_floats(self, name: str, dtype: str, *args: str) -> str:
        if name == "rem":
            return self._in_double("remainder_of", lambda: _REMAINDER, dtype, *args)
        return super()._on_floats(name, dtype, *args)

    def _libm(self, source: str, dtype: str, function: str, needed: str, otherwise: str, x: str) -> str:
        with self.f.when(needed, [(TYPES[dtype], otherwise)], rare=True) as result:
            result[0] = self._in_double(f"huge_{function}", lambda: _huge_angle_function(function), dtype, x)
        return result[0]

    def _to_bfloat16(self, source: str, dtype: str, attr: Any, x: str) -> str:
        return self.f(f"bitcast bfloat {self.f(f'fptrunc float {x} to bfloat')} to i16")

    def exchanged(self, x: Value, distance: int) -> Value:
        """The value of the thread of this warp whose number differs in the bits of `distance`."""
        f, size = self.f, elements.BYTES[x.dtype]

        def shuffled(word: str) -> str:
            return f(f"call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 {word}, i32 {distance}, i32 31)")

        kind = TYPES[x.dtype]
        if size < 4:
            return x._replace(text=f(f"trunc i32 {shuffled(f(f'zext {kind} {x.text} to i32'))} to {kind}"))
        words, result = f"<{size // 4} x i32>", "poison"
        given = f(f"bitcast {kind} {x.text} to {words}")
        for n in range(size // 4):
            word = shuffled(f(f"extractelement {words} {given}, i32 {n}"))
            result = f(f"insertelement {words} {result}, i32 {word}, i32 {n}")
        return x._replace(text=f(f"bitcast {words} {result} to {kind}"))

    def atomically(self, combine: str, pointer: str, x: Value) -> None:
        """Combine a value of 4 or 8 bytes with what is at a typed pointer."""
        f, kind, size = self.f, TYPES[x.dtype], elements.BYTES[x.dtype]
        order = 'syncscope("device") monotonic'
        if combine == "add" or (x.dtype[0] != "f" and combine != "mul"):
            name = {"f": "f", "u": "u" * (combine in ("max", "min"))}.get(x.dtype[0], "") + combine
            f(f"atomicrmw {name} {pointer}, {kind} {x.text} {order}, align {size}")
            return
        word, head, after, before = f"i{8 * size}", f.name(), f.name(), f.block
        expected, found = "%" + f.name(), "%" + f.name()
        f.do(f"br label %{head}")
        f.start(head)
        f.do(f"{expected} = phi {word} [0, %{before}], [{found}, %{head}]")
        new = self.apply(combine, x.dtype, [x._replace(text=f(f"bitcast {word} {expected} to {kind}")), x])
        bits = f(f"bitcast {kind} {new.text} to {word}")
        outcome = f(f"cmpxchg {pointer}, {word} {expected}, {word} {bits} {order} monotonic, align {size}")
        f.do(f"{found} = extractvalue {{{word}, i1}} {outcome}, 0")
        f.do(f"br i1 {f(f'extractvalue {{{word}, i1}} {outcome}, 1')}, label %{after}, label %{head}")
        f.start(after)
