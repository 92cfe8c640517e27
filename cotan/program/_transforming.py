"""What the transforms share: tracing a stage into a program, and the hooks that then see its operations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotan._core.staging import trace_closed
from cotan.interpreters import partial_eval as pe
from cotan.program._builder import Builder, conformed
from cotan.program._primitives import label_p
from cotan.program._program import Program, precision_of
from cotan.program._rewriting import rewrite_steps
from cotan.program._tracing import add_jaxpr
from cotan.program._types import Spec

Hooks = Mapping[str, Any] | None
Port = tuple[Any, Spec]  # a parameter's name, or an output's name or None, and its type
_STAGES = ("jvp", "linearize", "pullback", "seed", "batch")


def parameters_of(program: Program) -> list[Port]:
    return [(op.name, op.result) for op in program.parameters]


def outputs_of(program: Program) -> list[Port]:
    return list(zip(program.output_names, program.output_specs))


def staged(
    source: Program, stage: str, function: Callable[..., Sequence[Any]], inputs: list[Port], outputs: list[Port]
) -> Program:
    """The program of a flat function that transforms `source`, without the operations that nothing needs."""
    with precision_of(source):
        jaxpr = trace_closed(function, [spec.aval for _, spec in inputs])
        jaxpr = pe.dce_closed_jaxpr(jaxpr, [True] * len(jaxpr.outvars), True)[0]
    builder = Builder(f"{stage}({source.name})")
    args = [builder.input(builder._free_name(name), spec) for name, spec in inputs]
    results = []
    for x, (name, spec) in zip(add_jaxpr(builder, jaxpr, args), outputs, strict=True):
        x = conformed(x, spec, f"An output of {builder.name}", by_name=False)
        results.append(x if name is None else builder._apply(label_p, [x], {"name": name}))
    return builder.finish(results)


def hooked(program: Program, hooks: Hooks, stage: str) -> Program:
    """A stage's program, after its hooks have seen its operations."""
    if hooks is not None and (not isinstance(hooks, Mapping) or not set(hooks) <= set(_STAGES)):
        raise ValueError(f"hooks must map stages to layers. The stages are {_STAGES}, but got {hooks!r:.200}.")
    return rewrite_steps(program, (hooks or {}).get(stage))
