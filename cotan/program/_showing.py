"""A program for people to read: as text, or as a picture in Graphviz's language."""

from collections.abc import Iterator
from typing import Any

from cotan._backends.cpu.target import named_target
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr
from cotan._core.source import without_user_line
from cotan._core.tables import printable, table
from cotan.program._operations import Kind, Operation
from cotan.program._options import CompileOptions
from cotan.program._program import Program
from cotan.program._reading import as_program
from cotan.program._stages import job_type, prepare
from cotan.program._tracing import body_program

_LONGEST_LABEL = 200
_SHAPES = {Kind.parameter: "ellipse", Kind.constant: "plaintext"}


def _bodies(op: Operation) -> Iterator[tuple[str, Program]]:
    for name, value in op.params.items():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, (Jaxpr, ClosedJaxpr)):
                yield name, body_program(item)


def _listing(program: Program, shown: dict[Program, int]) -> Iterator[str]:
    """A body that is used again is only referred to, or else nested calls could take exponential space."""
    for op in program.operations:
        bodies = list(_bodies(op))
        given = [
            f"{name}={x!s:.{_LONGEST_LABEL}}"
            for name, x in op.params.items()
            if x is not None and name not in dict(bodies)
        ]
        yield printable(" ".join([repr(op), *given]))
        for name, body in bodies:
            is_new = body not in shown
            yield f"  {name} {shown.setdefault(body, len(shown))}" + (":" if is_new else ", as above")
            yield from ("    " + line for line in (_listing(body, shown) if is_new else ()))
    yield "return " + ", ".join(f"%{id}" for id in program.outputs)


def _kernels(program: Program, backend: str, options: CompileOptions) -> str:
    job_type(backend), named_target(options.cpu)  # a fault in these is the caller's, and not the program's
    try:
        prepared = prepare(program, backend, options)
    except (TypeError, ValueError, NotImplementedError) as error:  # the rest is worth showing all the same
        return "It cannot be compiled: " + printable(without_user_line(error))
    rows: list[tuple[Any, ...]] = [("item", "blocks", "threads", "schedule", "entry", "operations")]
    for x in prepared.kernels:
        geometry = [count if type(count) is int else "varies" for count in x.launch_geometry]
        rows.append((x.work_item_id, *geometry, x.schedule.kind, x.entry_name[:20], ", ".join(x.operations)))
    listed = table(rows, 3) if prepared.kernels else "None: it is all scalar code."
    return f"{listed}\nTemporaries take {prepared.buffer_plan.arena_bytes} bytes."


def show(p: Any, backend: str = "cpu", options: CompileOptions | None = None) -> str:
    """The signature, operations and kernels of a program, which may be in any form that `build` takes."""
    p = as_program(p)
    ports: list[tuple[Any, ...]] = [("input", op.name, op.result) for op in p.parameters]
    ports += [("output", name or n, x) for n, (name, x) in enumerate(zip(p.output_names, p.output_specs))]
    sections = {
        f"Signature of {printable(p.name)}": table(ports),
        "Program": "\n".join(_listing(p, {})),
        "Kernels": _kernels(p, backend, options or CompileOptions()),
    }
    return "\n\n".join(f"{title}\n  " + text.replace("\n", "\n  ") for title, text in sections.items())


def _label(*lines: Any) -> str:
    texts = [printable(str(line))[:_LONGEST_LABEL] for line in lines]
    escaped = [text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for text in texts]
    return 'label="' + "\\n".join(escaped) + '"'


def _statements(program: Program, shown: dict[Program, int]) -> Iterator[str]:
    own = f"p{shown[program]}"
    for op in program.operations:
        yield f"{own}_{op.id} [{_label(op.name, op.result)}, shape={_SHAPES.get(op.kind, 'box')}]"
        yield from (f"{own}_{operand} -> {own}_{op.id}" for operand in op.operands)
        for name, body in _bodies(op):
            if body not in shown:
                yield f"subgraph cluster_{shown.setdefault(body, len(shown))} {{ {_label(name)}"
                yield from (*_statements(body, shown), "}")
            yield from (f"p{shown[body]}_out{n} -> {own}_{op.id} [style=dashed]" for n in range(len(body.outputs)))
    for n, (id, name) in enumerate(zip(program.outputs, program.output_names)):
        yield f"{own}_out{n} [{_label(name or f'output {n}')}, shape=ellipse, peripheries=2]"
        yield f"{own}_{id} -> {own}_out{n}"


def to_dot(p: Any) -> str:
    """A program's operations as a Graphviz graph, with a box round each loop's or call's body."""
    p = as_program(p)
    return "\n  ".join(["digraph {", _label(p.name), *_statements(p, {p: 0})]) + "\n}\n"
