"""Elementwise operations as LLVM instructions, on scalars or vectors, with JAX's results where LLVM defines none."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cotan._backends.cpu.ir import TYPES, Function, literal, vector_of
from cotan._backends.cpu.target import Target
from cotan._compiler import elements, sizes

_PLAIN = {"add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor"}
_FLOAT_PLAIN = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}
_FLOAT_CALLS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "fma": "fma"}
_FLOAT_CALLS |= {"round_even": "roundeven", "round_away": "round", "max": "maximum", "min": "minimum"}
_INLINED = 4  # uses of one routine on scalars in a function; the rest are calls, which compile much faster
_INLINED_IN_ALL = 64  # likewise, for scalars and vectors in a whole program
_ORDERINGS = ("lt", "le", "gt", "ge")


class Value(NamedTuple):
    text: str
    dtype: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_of(TYPES[self.dtype], self.lanes)


class Operations:
    """Emits into one function. `helper(name)` declares a shared function; see `helpers.py`.

    `shared(routine, args)` names a function of the module that computes a routine on values like these. The module's
    functions may share `uses`, which counts the uses of each routine.
    """

    def __init__(
        self, f: Function, helper: Callable[[str], str], target: Target, shared: Callable[..., str], uses: Any = None
    ) -> None:
        self.f, self.helper, self.target = f, helper, target
        self.lanes = 1
        self.shared, self.uses = shared, Counter() if uses is None else uses
        self._inlined: Counter[Any] = Counter()

    def spread(self, x: Value, lanes: int) -> str:
        return x.text if x.lanes == lanes else self.f.splat(x.text, TYPES[x.dtype], lanes)

    def apply(self, name: str, dtype: str, args: Sequence[Value], attr: Any = None) -> Value:
        if name == "const":
            return Value(literal(attr, dtype), dtype)
        if name == "routine":
            return self._routine(attr, args)
        if name == "scale":
            return self._scale(attr, args)
        self.lanes = lanes = max(x.lanes for x in args)
        source, texts = args[-1].dtype, [self.spread(x, lanes) for x in args]
        if (method := getattr(self, "_" + name, None)) is not None:
            return Value(method(source, dtype, attr, *texts), dtype, lanes)
        if name in ("div", "rem") and source[0] != "f" and args[1].text.isdigit():
            if 0 < int(args[1].text) <= elements.limits(source)[1]:
                return Value(
                    self.f(f"{'s' if source[0] == 'i' else 'u'}{name} {self.kind(source)} {', '.join(texts)}"),
                    dtype,
                    lanes,
                )
        emit = self._on_floats if source[0] == "f" else self._on_integers
        return Value(emit(name, source, *texts), dtype, lanes)

    def _routine(self, routine: Any, args: Sequence[Value]) -> Value:
        self._inlined[routine] += 1
        self.uses[routine] += 1
        lanes = max(x.lanes for x in args)
        is_common = self.uses[routine] > _INLINED_IN_ALL or (lanes == 1 and self._inlined[routine] > _INLINED)
        if is_common and routine.cost > 12:
            result, listed = Value("", routine.ops[-1].dtype, lanes), ", ".join(f"{x.type} {x.text}" for x in args)
            return result._replace(text=self.f(f"call {result.type} @{self.shared(routine, args)}({listed})"))
        return self._inline(routine, args)

    def _inline(self, routine: Any, args: Sequence[Value]) -> Value:
        values: list[Value] = []
        for name, dtype, inputs, attr in routine.ops:
            values.append(
                args[attr] if name == "argument" else self.apply(name, dtype, [values[n] for n in inputs], attr)
            )
        return values[-1]

    def _scale(self, routine: Any, args: Sequence[Value]) -> Value:
        """`x * 2**n`, which AVX-512 has an instruction for."""
        f, dtype, lanes = self.f, args[0].dtype, max(x.lanes for x in args)
        width = 64 // elements.BYTES[dtype]
        if not self.target.has("avx512f") or lanes not in (width, 2 * width):
            return self._routine(routine, args)
        whole, kind = vector_of(TYPES[dtype], lanes), vector_of(TYPES[dtype], width)
        name, halves = f"llvm.x86.avx512.mask.scalef.p{'s' if dtype == 'f32' else 'd'}.512", []
        for start in range(0, lanes, width):
            x, n = (f.shuffle(whole, self.spread(arg, lanes), "poison", range(start, start + width)) for arg in args)
            halves.append(f(f"call {kind} @{name}({kind} {x}, {kind} {n}, {kind} poison, i{width} -1, i32 4)"))
        return Value(f.shuffle(kind, halves[0], halves[-1], range(lanes)), dtype, lanes)

    def kind(self, dtype: str) -> str:
        return vector_of(TYPES[dtype], self.lanes)

    def number(self, value: Any, dtype: str) -> str:
        return self.f.splat(literal(elements.to_bits(value, dtype), dtype), TYPES[dtype], self.lanes)

    def _call(self, name: str, dtype: str, *args: str, flags: str = "") -> str:
        kind = self.kind(dtype)
        return self.f(f"call {kind} @llvm.{name}({', '.join([f'{kind} {x}' for x in args])}{flags})")

    def choose(self, condition: str, dtype: str, yes: str, no: str) -> str:
        kind = self.kind(dtype)
        return self.f(f"select {self.kind('bool')} {condition}, {kind} {yes}, {kind} {no}")

    def _on_floats(self, name: str, dtype: str, *args: str) -> str:
        f, kind = self.f, self.kind(dtype)
        if name in _FLOAT_PLAIN:
            return f(f"{_FLOAT_PLAIN[name]} {kind} {args[0]}, {args[1]}")
        if name in _FLOAT_CALLS:
            return self._call(_FLOAT_CALLS[name], dtype, *args)
        if name == "neg":
            return f(f"fneg {kind} {args[0]}")
        if name == "fms":
            return self._call("fma", dtype, args[0], args[1], f(f"fneg {kind} {args[2]}"))
        if name == "fnma":
            return self._call("fma", dtype, f(f"fneg {kind} {args[0]}"), args[1], args[2])
        return f(f"fcmp {'une' if name == 'ne' else 'o' + name} {kind} {args[0]}, {args[1]}")

    def _on_integers(self, name: str, dtype: str, *args: str) -> str:
        f, kind, sign = self.f, self.kind(dtype), "s" if dtype[0] == "i" else "u"
        if name in _PLAIN:
            return f(f"{name} {kind} {args[0]}, {args[1]}")
        if name in ("eq", "ne", *_ORDERINGS):
            return f(f"icmp {sign * (name in _ORDERINGS)}{name} {kind} {args[0]}, {args[1]}")
        if name in ("max", "min"):
            return self._call(sign + name, dtype, *args)
        if name in ("div", "rem"):
            return self._divide(name, dtype, *args)
        if name.startswith("shift"):
            return self._shift(name, dtype, *args)
        if name == "neg":
            return f(f"sub {kind} zeroinitializer, {args[0]}")
        if name == "not":
            return f(f"xor {kind} {args[0]}, {self.number(1 if dtype == 'bool' else -1, dtype)}")
        if name == "population_count":
            return self._call("ctpop", dtype, *args)
        return self._call({"abs": "abs", "clz": "ctlz"}[name], dtype, *args, flags=", i1 false")

    def _divide(self, name: str, dtype: str, x: str, y: str) -> str:
        # The divisor is replaced before dividing, since the processor would trap on 0, and on the least value by -1.
        f, kind, signed = self.f, self.kind(dtype), dtype[0] == "i"
        zero = trapping = f(f"icmp eq {kind} {y}, zeroinitializer")
        if signed:
            negating = f(f"icmp eq {kind} {y}, {self.number(-1, dtype)}")
            trapping = f(f"or {self.kind('bool')} {zero}, {negating}")
        divisor = self.choose(trapping, dtype, self.number(1, dtype), y)
        result = f(f"{'s' if signed else 'u'}{name} {kind} {x}, {divisor}")
        if signed and name == "div":
            result = self.choose(negating, dtype, f(f"sub {kind} zeroinitializer, {x}"), result)
        return self.choose(zero, dtype, self.number(-1, dtype) if name == "div" else x, result)

    def _shift(self, name: str, dtype: str, x: str, amount: str) -> str:
        f, kind, last = self.f, self.kind(dtype), self.number(8 * elements.BYTES[dtype] - 1, dtype)
        if name == "shift_right_arithmetic":
            return f(f"ashr {kind} {x}, {self._call('umin', dtype, amount, last)}")
        shifted = f(f"{'shl' if name == 'shift_left' else 'lshr'} {kind} {x}, {amount}")
        return self.choose(f(f"icmp ule {kind} {amount}, {last}"), dtype, shifted, "zeroinitializer")

    def cast(self, how: str, x: str, source: str, dtype: str) -> str:
        return self.f(f"{how} {self.kind(source)} {x} to {self.kind(dtype)}")

    def _select(self, source: str, dtype: str, attr: None, condition: str, yes: str, no: str) -> str:
        return self.choose(condition, dtype, yes, no)

    def _bitcast(self, source: str, dtype: str, attr: None, x: str) -> str:
        return x if TYPES[source] == TYPES[dtype] else self.cast("bitcast", x, source, dtype)

    def _clamp(self, source: str, dtype: str, limit: int, x: str) -> str:
        if source[0] == "i":
            x = self._call("smax", source, x, "zeroinitializer")
        if not sizes.are_known(limit):
            x = x if TYPES[source] == "i64" else self.cast("zext", x, source, dtype)
            return self._call("umin", dtype, x, self.f.splat(self.f.integer(limit), "i64", self.lanes))
        if limit < elements.limits(source)[1]:
            x = self._call("umin", source, x, self.number(limit, source))
        return x if TYPES[source] == "i64" else self.cast("zext", x, source, dtype)

    def _convert(self, source: str, dtype: str, attr: None, x: str) -> str:
        if dtype == "bool":
            return self.f(f"{'fcmp une' if source[0] == 'f' else 'icmp ne'} {self.kind(source)} {x}, zeroinitializer")
        grows = source == "bool" or elements.BYTES[dtype] > elements.BYTES[source]
        if dtype[0] == "f":
            how = {"f": "fpext" if grows else "fptrunc", "i": "sitofp"}.get(source[0], "uitofp")
            return self.cast(how, x, source, dtype)
        if source[0] == "f":
            return self._saturate(x, source, dtype)
        if TYPES[source] == TYPES[dtype]:
            return x
        return self.cast("trunc" if not grows else "sext" if source[0] == "i" else "zext", x, source, dtype)

    def _saturate(self, x: str, source: str, dtype: str) -> str:
        # LLVM's own saturating casts go one lane at a time.
        f, kind, (low, high) = self.f, self.kind(source), elements.limits(dtype)
        result = self.cast("fptosi" if dtype[0] == "i" else "fptoui", x, source, dtype)
        for test, bound, value in ("oge", high + 1, high), ("ole", low, low), ("uno", 0, 0):
            beyond = f(f"fcmp {test} {kind} {x}, {self.number(bound, source)}")
            result = self.choose(beyond, dtype, self.number(value, dtype), result)
        return result

    def _from_bfloat16(self, source: str, dtype: str, attr: None, x: str) -> str:
        bits = self.f(f"shl {self.kind('u32')} {self.cast('zext', x, source, 'u32')}, {self.number(16, 'u32')}")
        return self.cast("bitcast", bits, "u32", dtype)

    def _to_bfloat16(self, source: str, dtype: str, attr: None, x: str) -> str:
        def on_bits(name: str, a: str, b: str | int) -> str:
            return self.f(f"{name} {self.kind('u32')} {a}, {self.number(b, 'u32') if isinstance(b, int) else b}")

        bits = self.cast("bitcast", x, source, "u32")
        to_even = on_bits("add", on_bits("add", bits, 0x7FFF), on_bits("and", on_bits("lshr", bits, 16), 1))
        is_nan = self.f(f"fcmp uno {self.kind(source)} {x}, zeroinitializer")
        rounded = self.choose(is_nan, "u32", on_bits("or", bits, 0x400000), to_even)
        return self.cast("trunc", on_bits("lshr", rounded, 16), "u32", dtype)

    def _from_float16(self, source: str, dtype: str, attr: None, x: str) -> str:
        half = vector_of("half", self.lanes)
        return self.f(f"fpext {half} {self.f(f'bitcast {self.kind(source)} {x} to {half}')} to {self.kind(dtype)}")

    def _to_float16(self, source: str, dtype: str, attr: None, x: str) -> str:
        half = vector_of("half", self.lanes)
        return self.f(f"bitcast {half} {self.f(f'fptrunc {self.kind(source)} {x} to {half}')} to {self.kind(dtype)}")

    def _libm(self, source: str, dtype: str, function: str, needed: str, otherwise: str, x: str) -> str:
        f, lanes = self.f, self.lanes
        some = needed if lanes == 1 else f(f"call i1 @llvm.vector.reduce.or(<{lanes} x i1> {needed})")
        with f.when(some, [(self.kind(dtype), otherwise)], rare=True) as result:
            memory = f.alloca("double", lanes)
            f.store(x if source == "f64" else self.cast("fpext", x, source, "f64"), "double", lanes, memory)
            f.do(f"call void @{self.helper('libm_' + function)}(ptr {memory}, i64 {lanes})")
            exact = f.load("double", lanes, memory)
            exact = exact if dtype == "f64" else self.cast("fptrunc", exact, "f64", dtype)
            result[0] = self.choose(needed, dtype, exact, otherwise)
        return result[0]

    def accumulate(self, combine: str, total: Value, x: Value) -> Value:
        """One step of a reduction. The sign of an extreme that is zero is not kept, which makes it much cheaper."""
        if combine not in ("max", "min") or x.dtype[0] != "f":
            return self.apply(combine, x.dtype, [total, x])
        # A comparison with NaN is false, so this keeps a NaN total in one instruction.
        better = self.apply("gt" if combine == "max" else "lt", "bool", [x, total])
        kept = self.apply("select", x.dtype, [better, x, total])
        return self.apply("select", x.dtype, [self.apply("ne", "bool", [x, x]), x, kept])

    def add_dot_products(self, total: Value, a: Value, b: Value) -> Value:
        """Add the products of two vectors of bytes to any lanes of a total, in a form that has dot instructions."""
        f, lanes = self.f, total.lanes
        whole, part = vector_of("i32", lanes), lanes // (2 if self.target.is_x86 else 4)
        products = self.apply("mul", "i32", [self.apply("convert", "i32", [x]) for x in (a, b)]).text
        kind, sums = vector_of("i32", part), f.shuffle(whole, total.text, "poison", range(part))
        if self.target.is_x86:
            even, odd = (f.shuffle(whole, products, "poison", range(first, lanes, 2)) for first in (0, 1))
            sums = f(f"add {kind} {sums}, {f(f'add {kind} {even}, {odd}')}")
        else:
            sums = f(f"call {kind} @llvm.vector.partial.reduce.add({kind} {sums}, {whole} {products})")
        spread = f.shuffle(kind, sums, "poison", [n % part for n in range(lanes)])
        return total._replace(
            text=f.shuffle(whole, spread, total.text, [n + lanes * (n >= part) for n in range(lanes)])
        )

    def across_lanes(self, combine: str, x: Value) -> Value:
        """The reduction of one vector, as a tree."""
        if x.dtype[0] != "f":
            name = ("s" if x.dtype[0] == "i" else "u") * (combine in ("max", "min")) + combine
            scalar = TYPES[x.dtype]
            return Value(
                self.f(f"call {scalar} @llvm.vector.reduce.{name}({vector_of(scalar, x.lanes)} {x.text})"), x.dtype
            )
        while x.lanes > 1:
            kind, half = vector_of(TYPES[x.dtype], x.lanes), x.lanes // 2
            if half == 1:
                parts = [self.f(f"extractelement {kind} {x.text}, i32 {n}") for n in range(2)]
            else:
                parts = [self.f.shuffle(kind, x.text, "poison", range(start, start + half)) for start in (0, half)]
            x = self.accumulate(combine, *(Value(part, x.dtype, half) for part in parts))
        return x
