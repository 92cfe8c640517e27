"""Reading a program. Every operation goes through the builder, so each type is derived, and none is trusted."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from cotan import lax
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.primitive import Primitive
from cotan._core.source import without_user_line
from cotan._core.trace import state
from cotan.program._builder import Builder, scan_params
from cotan.program._errors import ErrorKind, ProgramError, WireError, WireKind
from cotan.program._operations import PRIMITIVES_OF, Kind
from cotan.program._program import Program
from cotan.program._tracing import body_scope
from cotan.program._types import Spec
from cotan.program._value import Value
from cotan.program._wire import catalogue, layouts, portable, stream
from cotan.program._wire.stream import Size, invalid
from cotan.program._wire.values import ValueSource

_KINDS = tuple(Kind)


class _Frame:
    """A graph that is being read."""

    def __init__(self, name: str, count: int) -> None:
        self.builder, self.size, self.in_scan = Builder(name), Size(count), False


class _Reader(ValueSource):
    def __init__(self, data: memoryview) -> None:
        super().__init__(data)
        self.frames: list[_Frame] = []
        self.shared: list[tuple[Program, Size]] = []

    @property
    def builder(self) -> Builder:
        return self.frames[-1].builder

    def file(self) -> Program:
        if not stream.MAGIC.startswith(self.data[:4]):
            message = f"This is not a Cotan program: it starts with {bytes(self.data[:4])!r}, not {stream.MAGIC!r}."
            raise WireError(WireKind.BadMagic, message)
        self.take(4)
        if (version := self.u32()) != stream.VERSION:
            message = f"This program has format version {version}, but this Cotan reads only {stream.VERSION}."
            raise WireError(WireKind.UnsupportedVersion, f"{message} Upgrade Cotan.")
        program, _ = self.program(self.string())
        if self.remaining:
            invalid(f"{self.remaining} bytes follow its end")
        return program

    def program(self, name: str) -> tuple[Program, Size]:
        stream.check_nesting(len(self.frames) + 1, sum(frame.in_scan for frame in self.frames))
        count = self.fitting(self.u32())
        self.frames.append(frame := _Frame(name, count))
        frame.size.check()
        for _ in range(count):
            self.operation()
        program = frame.builder.finish(self.list(self.operand))
        self.frames.pop()
        return program, frame.size

    def graph(self, shared: bool = True) -> ClosedJaxpr:
        number = self.u32() if shared else 0
        if number > len(self.shared):
            raise WireError(WireKind.InvalidReference, f"Graph {number} is used before it is defined.")
        program, size = self.shared[number - 1] if number else self.program("body")
        if shared and not number:
            self.shared.append((program, size))
        self.frames[-1].size.include(size, self.frames[-1].in_scan)
        self.frames[-1].size.check()
        return program.jaxpr

    def operand(self) -> Value:
        id, count = self.u32(), len(self.builder.operations)
        if id >= count:
            raise WireError(WireKind.InvalidReference, f"Operation {id} is used when only {count} are defined.")
        return self.builder._value(id)

    def operands(self, count: int | None = None) -> list[Value]:
        count = self.u32() if count is None else count
        stream.check_operands(count)
        values = [self.operand() for _ in range(self.fitting(count))]
        if not all(isinstance(x.spec, Spec) for x in values):
            raise ProgramError(ErrorKind.InvalidOperation, "An operand holds several results, and is no projection.")
        return values

    def operation(self) -> None:
        kind = self.choice(_KINDS, "kind of operation")
        self.frames[-1].in_scan = kind is Kind.scan
        if kind is Kind.parameter:
            self.builder.input(self.string(), self.spec())
        elif kind is Kind.constant:
            self.builder.constant(*self.array()[::-1])
        elif kind is Kind.projection:
            self.builder.projection(self.operand(), self.u32())
        elif kind is Kind.scan:
            length, carries = self.extent(), self.operands()
            self.add(lax.scan_p, carries, scan_params(self.graph(shared=False), length), [x.names for x in carries])
        elif kind is Kind.primitive:
            self.full()
        else:
            self.short(kind)

    def primitive(self, name: str) -> Primitive:
        return catalogue.primitive_named(name) or self.unknown("primitive", name)

    def short(self, kind: Kind) -> None:
        layout, choices = layouts.LAYOUTS[kind], PRIMITIVES_OF[kind]
        name = self.choice(choices, f"{kind} operation") if len(choices) > 1 else choices[0]
        args, params, names = self.operands(layout.operands), {}, None
        for key, form in layout.fields.items():
            params[key], given = layouts.read_field(self, form)
            names = names if given is None else given
        params |= layouts.implied(kind, name, params, [len(x.shape) for x in args])
        self.add(self.primitive(name), args, params, names)

    def full(self) -> None:
        primitive, args, params = self.primitive(self.string()), self.operands(), dict[str, Any]()
        self.frames[-1].in_scan = primitive is lax.scan_p
        for _ in range(self.fitting(self.u32())):
            if (key := self.string()) in params:
                invalid(f"{primitive.name} has the parameter {key!r:.50} twice")
            with body_scope(primitive, params) if key == "jaxpr" else contextlib.nullcontext():
                params[key] = self.value()
        names = self.list(lambda: self.list(self.string))
        if not primitive.multiple_results and len(names) != 1:
            invalid(f"{primitive.name} has one result, but names for {len(names)}")
        self.add(primitive, args, params, names if primitive.multiple_results else names[0])

    def add(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any], names: Any) -> None:
        if (fault := catalogue.fault(primitive.name, params)) is not None:
            raise ProgramError(ErrorKind.InvalidOperation, f"The program is ill-formed: {fault}.")
        # The one primitive whose shape rule can make far more results than its bytes pay for.
        if primitive is lax.unstack_p and args[0].shape[params["axis"]] != len(names):
            invalid(f"unstack of {args[0].spec} has names for {len(names)} results")
        if "axis_index_groups" in params or "perm" in params:
            _check_collective(primitive.name, params)
        self.builder._apply(primitive, args, portable.from_plain(primitive, params, [x.spec.aval for x in args]), names)


def _check_collective(name: str, params: dict[str, Any]) -> None:
    """What a collective says about its mapped axes must be true of those in scope, which its shape rule cannot see."""
    axes, sizes = params.get("axis_name", params.get("axes", ())), dict(state.axes)
    if not all(axis in sizes for axis in axes):
        return  # it cannot run until a `vmap` or a `shard_map` gives it the axis
    total = math.prod(sizes[axis] for axis in axes)
    groups = params.get("axis_index_groups") or [range(total)]
    fits = {len(group) for group in groups} == {params.get("axis_size", len(groups[0]))}
    if params.get("axis_index_groups"):
        members = sorted(member for group in groups for member in group)
        fits = fits and len(members) == total and members == list(range(total))
    pairs = params.get("perm", ())
    fits = fits and all(len(pair) == 2 and max(pair) < total for pair in pairs)
    if not fits or any(len(set(ends)) < len(pairs) for ends in zip(*pairs)):
        raise ProgramError(ErrorKind.ShapeMismatch, f"The parameters of {name} do not fit a mapped axis of {total}.")


def loads(data: bytes | bytearray | memoryview) -> Program:
    """The program in these bytes. No code in them is run, and bad bytes raise `WireError` or `ProgramError`."""
    try:
        view = memoryview(data).cast("B")
    except TypeError:
        raise TypeError(
            f"loads takes the bytes of a program, got {type(data).__name__}. Read the file first."
        ) from None
    reader = _Reader(view)
    try:
        return reader.file()
    except (WireError, ProgramError):
        raise
    except RecursionError:
        raise WireError(WireKind.TooLarge, "The program nests too deeply to be read.") from None
    except Exception as error:  # a mesh, a symbolic size or a rule has refused what the data says about it
        problem = without_user_line(error).rstrip(".")
        message = f"These bytes are not a valid program: before offset {reader.position}, {problem:.300}."
        raise WireError(WireKind.InvalidArtifact, message) from error
