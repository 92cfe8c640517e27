"""A caller's derivative rules. While a program is differentiated, each operation that has one is wrapped in `ruled`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from cotan._core.array import typeof
from cotan._core.lists import merge, select
from cotan._core.source import with_user_line
from cotan.interpreters import ad
from cotan.lax._builtin import Builtin, aval_of
from cotan.lax._custom_call import ReverseRule
from cotan.program._builder import Builder
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._interpret import Context, handler_for
from cotan.program._operations import Operation
from cotan.program._program import Program
from cotan.program._rewriting import replacement, rewrite_steps, under_result_names
from cotan.program._types import Spec
from cotan.program._value import Value

Rules = Mapping[Any, Callable[..., Any]] | None


class Dual(NamedTuple):
    """A value and its tangent, which is None for a value that is not of floats."""

    primal: Any
    tangent: Any


class RuleContext(Context):
    """What a derivative rule sees. For a forward rule `args` are `Dual`s, and `is_zero(i)` asks about a tangent."""

    def __init__(self, op: Operation, specs: Sequence[Spec]) -> None:
        builder = Builder(f"the rule for {op.name}")
        self.primals = [builder.input(f"x{position}", spec) for position, spec in enumerate(specs)]
        super().__init__(op, self.primals, lambda args: None, builder, ([], [None] * len(specs)))
        self.zero_tangents = [False] * len(specs)

    def primal(self) -> Any:
        """The operation's own result."""
        return self.builder._unpacked(self.builder.copy(self.op, self.primals))

    def default(self, *args: Any) -> NoReturn:
        message = (
            f"A derivative rule has no layer below it. A forward rule for {self.op.name} defers by returning None."
        )
        raise ProgramError(ErrorKind.InvalidOperation, message)

    def is_zero(self, i: int) -> bool:
        return self.zero_tangents[i]


def _listed(x: Any) -> list[Any]:
    return list(x) if isinstance(x, (list, tuple)) and not isinstance(x, Dual) else [x]


def _or_zeros(builder: Builder, x: Any, spec: Spec, what: str) -> Value:
    return replacement(builder, 0 if x is None else x, spec, what)


def _is_inexact(spec: Spec) -> bool:
    return spec.aval.kind in "fc"


class Ruled(Builtin):
    """The operation `op` on operands of types `specs`, with a `forward` or a `backward` rule."""

    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, op: Operation, **params: Any) -> list[Any]:
        return [spec.aval for spec in _listed(op.result)]

    def effects(self, *avals: Any, op: Any, **params: Any) -> frozenset[Any]:
        return op.eqn.effects

    def expand(self, *args: Any, op: Operation, **params: Any) -> list[Any]:
        return _listed(op.evaluate(*args))

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
        if params["backward"] is not None:

            def forward(args: Sequence[Any], perturbed: Sequence[bool]) -> tuple[Any, ...]:
                return self.expand(*args, **params), list(args), lambda saved, cts: self._pulled(saved, cts, **params)

            return ReverseRule(forward, params["op"].name).differentiate(primals, tangents)
        if (found := self._pushed(primals, tangents, **params)) is not None:
            return found
        return ad.jvp_flat(lambda *args: self.expand(*args, **params), primals, tangents)

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        linear = [ad.is_undefined_primal(x) for x in args]
        # The operation is linear in these operands, so its rule gives the same whatever they are.
        primals = [ad.instantiate_zeros(ad.Zero(aval_of(x))) if flag else x for x, flag in zip(args, linear)]
        return merge(linear, [None] * len(args), select(linear, self._pulled(primals, cotangents, **params)))

    def _pushed(self, primals: Any, tangents: Any, *, op: Operation, specs: Any, forward: Any, backward: Any) -> Any:
        ctx, given, results = RuleContext(op, specs), [type(t) is not ad.Zero for t in tangents], _listed(op.result)
        builder, what = ctx.builder, f"A result of the rule for {op.name}"
        pushed = [
            builder.input(f"t{position}", spec) if flag else builder.full(spec, 0) if _is_inexact(spec) else None
            for position, (spec, flag) in enumerate(zip(specs, given))
        ]
        ctx.args, ctx.zero_tangents = list(map(Dual, ctx.primals, pushed)), [not flag for flag in given]
        if (answer := forward(ctx)) is None:
            return None
        answers = _counted(answer, len(results), op)
        duals = answers if all(isinstance(x, Dual) for x in answers) else map(Dual, _listed(ctx.primal()), answers)
        outputs, flowing = list(zip(duals, results)), list(map(_is_inexact, results))
        values = [replacement(builder, dual.primal, spec, what) for dual, spec in outputs]
        values += [_or_zeros(builder, dual.tangent, spec, what) for dual, spec in select(flowing, outputs)]
        found = builder.finish(values).jaxpr(*primals, *select(given, tangents))
        zeros = [ad.Zero(spec.aval.to_tangent_aval()) for spec in results if not _is_inexact(spec)]
        return found[: len(results)], merge(flowing, zeros, found[len(results) :])

    def _pulled(self, primals: Any, cotangents: Any, *, op: Operation, specs: Any, forward: Any, backward: Any) -> Any:
        ctx, results = RuleContext(op, specs), _listed(op.result)
        flowing, active = list(map(_is_inexact, results)), list(map(_is_inexact, specs))
        incoming = [ctx.builder.input(f"ct{i}", spec) if flowing[i] else None for i, spec in enumerate(results)]
        answers = _counted(backward(ctx, *incoming), len(specs), op)
        what = f"A cotangent from the rule for {op.name}"
        values = [_or_zeros(ctx.builder, x, spec, what) for x, spec in select(active, list(zip(answers, specs)))]
        found = ctx.builder.finish(values).jaxpr(*primals, *map(ad.instantiate_zeros, select(flowing, cotangents)))
        return merge(active, [ad.Zero(typeof(x).to_tangent_aval()) for x, on in zip(primals, active) if not on], found)


ruled_p = Ruled("ruled")


def _counted(answer: Any, count: int, op: Operation) -> list[Any]:
    if len(answers := _listed(answer)) != count:
        message = f"The rule for {op.name} must return {count} values, but returned {len(answers)}."
        raise ProgramError(ErrorKind.InvalidOperation, message)
    return answers


def with_rules(program: Program, jvp_rules: Rules, vjp_rules: Rules, only: Any = None) -> Program:
    """The program with its rules attached to its operations, or `only` to those of one kind."""
    for rules in jvp_rules, vjp_rules:
        if not (rules is None or isinstance(rules, Mapping) or callable(rules)):
            raise TypeError(with_user_line(f"Rules map names and kinds to functions, but got {rules!r:.200}."))

    def attach(ctx: Context) -> Any:
        op = ctx.op
        forward, backward = handler_for(jvp_rules or {}, op), handler_for(vjp_rules or {}, op)
        if op.eqn is None or only not in (None, op.kind) or (forward is None and backward is None):
            return None
        specs = tuple(x.spec for x in under_result_names(op, ctx.args))
        params = {"op": op, "specs": specs, "forward": forward, "backward": backward}
        names = [spec.names for spec in _listed(op.result)]
        results = ctx.builder._unpacked(ctx.builder._apply(ruled_p, ctx.args, params, names, op.eqn.source_info))
        return results[0] if isinstance(op.result, Spec) else results

    return rewrite_steps(program, attach if jvp_rules or vjp_rules else None)


def without_rules(program: Program) -> Program:
    """The program with each operation back in its own form."""

    def detach(ctx: Context) -> Any:
        if ctx.op.primitive is not ruled_p:
            return None
        results = _listed(ctx.builder._unpacked(ctx.builder.copy(ctx.op.params["op"], ctx.args)))
        return [Value(x.builder, x.id, spec) for x, spec in zip(results, ctx.op.result)]

    return rewrite_steps(program, detach)
