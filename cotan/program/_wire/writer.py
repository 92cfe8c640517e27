"""Writing a program. Equal graphs are written once, and the hash that finds them is also the fingerprint."""

import contextlib
import hashlib
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, jaxprs_in_params
from cotan._core.source import without_user_line
from cotan._core.trace import state
from cotan.interpreters import mlir
from cotan.lax._custom_call import CustomCall
from cotan.program._builder import Builder, scan_params
from cotan.program._errors import WireError, WireKind
from cotan.program._naming import result_names
from cotan.program._operations import PRIMITIVES_OF, Kind, Operation
from cotan.program._program import Program, precision_of
from cotan.program._tracing import body_program, body_scope
from cotan.program._types import Spec
from cotan.program._wire import catalogue, layouts, portable, stream
from cotan.program._wire.stream import Sink, Size, not_storable
from cotan.program._wire.values import ValueSink

_CODES = {kind: code for code, kind in enumerate(Kind)}
_REACHING_OUT = ("host_call", "foreign_call", "pure_callback", "io_callback", "debug_callback", "raise_if")
_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Graph:
    """An encoded graph. Each chunk is bytes, or a (graph, whether it may be shared) pair."""

    def __init__(self, chunks: list[Any], size: Size) -> None:
        self.chunks, self.size = chunks, size
        # The same operations get other types under other mapped axes.
        digest = hashlib.sha256(repr((state.axes, sorted(settings.cotan_checked_axes, key=str))).encode())
        for chunk in chunks:
            digest.update(chunk[0].digest if type(chunk) is tuple else chunk)
        self.digest = digest.digest()

    def pieces(self, numbers: dict[bytes, int]) -> Iterator[Any]:
        """The bytes. `numbers` has the shared graphs that are already written, counted from 1 as each ends."""
        for chunk in self.chunks:
            if type(chunk) is not tuple:
                yield chunk
                continue
            graph, shared = chunk
            number = numbers.get(graph.digest, 0) if shared else 0
            if shared:
                yield number.to_bytes(4, "little")
            if not number:
                yield from graph.pieces(numbers)
                if shared:
                    numbers[graph.digest] = len(numbers) + 1


class Writer:
    """Encodes the graphs of one file. A `lenient` one only hashes, so it has no limits and refuses nothing."""

    def __init__(self, lenient: bool) -> None:
        self.lenient = lenient
        self.depth = 0
        self.constraints: set[tuple[str, ...]] = set()
        self._graphs: dict[Any, Graph] = {}
        self._rules: dict[Any, dict[str, Any]] = {}

    def graph(self, program: Program, order: int = 0) -> Graph:
        """`order` counts the derivative rules that the program is inside."""
        key = (program, order, state.axes)
        if key not in self._graphs:
            self.depth += 1
            try:
                if not self.lenient:
                    stream.check_nesting(self.depth, 0)
                self._graphs[key] = _GraphSink(self, order).encode(program)
            finally:
                self.depth -= 1
        return self._graphs[key]

    def rule_graphs(self, params: dict[str, Any], order: int) -> dict[str, Any]:
        """The graphs of a custom derivative. A rule that cannot be traced or stored is left out, and fails if used."""
        if order >= portable.STORED_ORDER:
            return {}
        key = (params["rule"], params["call_jaxpr"], order)
        if key not in self._rules:
            lenient, self.lenient = self.lenient, False
            try:
                self._rules[key] = portable.rule_graphs(params)
                for jaxpr in filter(None, self._rules[key].values()):
                    self.graph(body_program(jaxpr), order + 1)
            except Exception:  # whatever a user's rule raises
                self._rules[key] = {}
            finally:
                self.lenient = lenient
        return self._rules[key]


def _is_listed(op: Operation) -> bool:
    return op.primitive is None or catalogue.primitive_named(op.primitive.name) is op.primitive


def _is_innermost(op: Operation) -> bool:
    """Whether the operation has a line of the user's to blame, and no body with a better one."""
    return op.eqn is not None and op.eqn.source_info is not None and not any(jaxprs_in_params(op.eqn.params))


def _reaches_out(jaxpr: Jaxpr) -> bool:
    if _reaches_out not in jaxpr.memo:
        jaxpr.memo[_reaches_out] = any(
            eqn.primitive.name in _REACHING_OUT or any(map(_reaches_out, jaxprs_in_params(eqn.params)))
            for eqn in jaxpr.eqns
        )
    return jaxpr.memo[_reaches_out]


def _expanded(program: Program) -> Program:
    """The program with calls to their expansions in place of the primitives that the format does not list."""
    builder, values = Builder(program.name), list[Any]()
    for op in program.operations:
        args = [values[id] for id in op.operands]
        call = None if _is_listed(op) or op.name in _REACHING_OUT else portable.as_call(op.eqn)
        if call is None or any(map(_reaches_out, jaxprs_in_params(call[1]))):
            values.append(builder.copy(op, args))
            continue
        single = isinstance(op.result, Spec)
        names = [spec.names for spec in ([op.result] if single else op.result)]
        result = builder._apply(call[0], args, call[1], names, op.eqn.source_info)
        values.append(builder.projection(result, 0) if single else result)
    return builder.finish([values[id] for id in program.outputs])


def _token(x: Any) -> str:
    """Text that stands for an object which cannot be stored, in this process."""
    if isinstance(x, (tuple, list)):
        return repr([_token(item) for item in x])
    try:
        return _tokens.setdefault(x, uuid.uuid4().hex)
    except TypeError:
        return repr(x)


class _GraphSink(ValueSink):
    def __init__(self, writer: Writer, order: int) -> None:
        super().__init__(writer.constraints)
        self.writer, self.order = writer, order
        self.in_scan = self.in_rule = False

    def encode(self, program: Program) -> Graph:
        if not all(map(_is_listed, program.operations)):
            program = _expanded(program)
        self.program, self.size = program, Size(len(program.operations))
        self.list(program.operations, self.operation)
        self.list(program.outputs, self.u32)
        if not self.writer.lenient:
            self.size.check()
        return Graph(self.chunks, self.size)

    def graph(self, jaxpr: ClosedJaxpr | Jaxpr, shared: bool = True) -> None:
        if isinstance(jaxpr, Jaxpr) and jaxpr.constvars:
            not_storable("A computation with constants of its own")
        graph = self.writer.graph(body_program(jaxpr), self.order + self.in_rule)
        self.size.include(graph.size, self.in_scan)
        self.chunks.append((graph, shared))

    def operation(self, op: Operation) -> None:
        start = len(self.chunks)
        try:
            if op.eqn is None:
                self._leaf_operation(op)
            else:
                self._equation(op)
        except WireError as error:
            if not self.writer.lenient:
                if error.kind is WireKind.NotStorable and _is_innermost(op):
                    error.args = (without_user_line(error) + f"\nAt {op.eqn.source_info}.",)
                raise
            del self.chunks[start:]
            self.string(repr((op, _token(op.primitive), _token(op.value), _token(list(op.params.items())))))

    def _leaf_operation(self, op: Operation) -> None:
        self.u32(_CODES[op.kind])
        if op.kind is Kind.parameter:
            self.string(op.name)
            self.spec(op.result)
        elif op.kind is Kind.constant:
            self.array(op.result, op.value)
        else:
            self.u32(op.operands[0])
            self.u32(op.index)

    def _equation(self, op: Operation) -> None:
        name = op.primitive.name
        if not _is_listed(op):
            calls_out = name in _REACHING_OUT or op.primitive in mlir.lowerings
            reason = "calls Python or a native library" if calls_out else "has no lowering to other primitives"
            message = f"The operation {name} {reason}, so it cannot be stored. Remove it, or write it with array code."
            raise WireError(WireKind.NotStorable, message)
        stream.check_operands(len(op.operands))
        params = portable.to_plain(op.eqn)
        if (fault := catalogue.fault(name, params)) is not None:
            not_storable(f"An operation in which {fault}")
        self.in_scan, specs = op.kind is Kind.scan, [self.program.type_of(id) for id in op.operands]
        if self.in_scan and self._is_plain_scan(op, params, specs):
            self.u32(_CODES[Kind.scan])
            self.extent(params["length"])
            self.list(op.operands, self.u32)
            self.graph(params["jaxpr"], shared=False)
        elif op.kind in layouts.LAYOUTS and self._fits(op, params, specs):
            self._short(op, params)
        else:
            self._full(op, params)

    def _is_plain_scan(self, op: Operation, params: dict[str, Any], specs: list[Spec]) -> bool:
        same_names = [spec.names for spec in specs] == [spec.names for spec in op.result]
        return same_names and params == scan_params(params["jaxpr"], params["length"])

    def _fits(self, op: Operation, params: dict[str, Any], specs: list[Spec]) -> bool:
        layout, ranks = layouts.LAYOUTS[op.kind], [len(spec.shape) for spec in specs]
        if layout.operands not in (None, len(specs)) or not layout.fields.keys() <= params.keys():
            return False
        rest = {key: x for key, x in params.items() if key not in layout.fields}
        if rest != layouts.implied(op.kind, op.name, params, ranks):
            return False
        return layouts.has_names(layout) or op.result.names == result_names(
            op.primitive, specs, params, op.result.shape
        )

    def _short(self, op: Operation, params: dict[str, Any]) -> None:
        layout, choices = layouts.LAYOUTS[op.kind], PRIMITIVES_OF[op.kind]
        self.u32(_CODES[op.kind])
        if len(choices) > 1:
            self.u32(choices.index(op.name))
        for number in (len(op.operands), *op.operands) if layout.operands is None else op.operands:
            self.u32(number)
        for key, form in layout.fields.items():
            layouts.write_field(self, form, params[key], op.result)

    def _full(self, op: Operation, params: dict[str, Any]) -> None:
        if isinstance(op.primitive, CustomCall):
            params |= self.writer.rule_graphs(op.eqn.params, self.order)
        self.u32(_CODES[Kind.primitive])
        self.string(op.primitive.name)
        self.list(op.operands, self.u32)
        self.u32(len(params))
        # A body comes last, since the other parameters say what scope it is read in.
        for key in sorted(params, key=lambda key: (key == "jaxpr", key)):
            self.string(key)
            self.in_rule = key in portable.RULE_GRAPHS
            with body_scope(op.primitive, params) if key == "jaxpr" else contextlib.nullcontext():
                self.value(params[key])
        self.in_rule = False
        results = [op.result] if isinstance(op.result, Spec) else op.result
        self.list(results, lambda spec: self.list(spec.names, self.string))


def _header(program: Program) -> list[Any]:
    sink = Sink()
    sink.u32(stream.VERSION)
    sink.string(program.name)
    return [stream.MAGIC, *sink.chunks]


def dumps(p: Program) -> bytes:
    """The program in the wire format. Equal programs give equal bytes, in any process."""
    if not isinstance(p, Program):
        raise TypeError(f"dumps takes a Program, got {type(p).__name__}. Make one with from_function.")
    with precision_of(p):
        return b"".join([*_header(p), *Writer(lenient=False).graph(p).pieces({})])


def fingerprint(program: Program) -> str:
    with precision_of(program):
        return hashlib.sha256(b"".join([*_header(program), Writer(lenient=True).graph(program).digest])).hexdigest()
