"""The `jit` primitive, a call to a jaxpr."""

import itertools
from collections.abc import Sequence
from typing import Any

from cotan._core import hooks
from cotan._core.avals import same_type
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, memoised
from cotan._core.lists import merge, partition, select, split_list
from cotan._core.primitive import Primitive
from cotan.interpreters import ad, batching
from cotan.interpreters import partial_eval as pe
from cotan.lax._builtin import Builtin
from cotan.lax._refs import discharged, must_discharge, through_values


@memoised
def forward_inputs(jaxpr: ClosedJaxpr, num_outputs: int, num_inputs: int) -> tuple[ClosedJaxpr, list[int | None]]:
    """Drop those of the last outputs that are among the last inputs, and say for each which input it is, if any."""
    positions = dict(list(zip(jaxpr.invars, itertools.count()))[len(jaxpr.invars) - num_inputs :])
    kept, candidates = split_list(jaxpr.outvars, len(jaxpr.outvars) - num_outputs)
    sources = [positions.get(atom) for atom in candidates]
    kept += [atom for atom, source in zip(candidates, sources) if source is None]
    if len(kept) == len(jaxpr.outvars):
        return jaxpr, sources
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(outvars=kept)), sources


class Jit(Builtin):
    """A call. Each rule transforms the jaxpr once, however often it is called."""

    multiple_results = True
    cache_types = False

    def bind(self, *args: Any, **params: Any) -> Any:
        jaxpr = params["jaxpr"]
        if not must_discharge(args, jaxpr):
            return Primitive.bind(self, *args, **params)

        def run(values: list[Any], changed: list[bool]) -> list[Any]:
            return self.bind(*values, **params | {"jaxpr": discharged(jaxpr, changed)})

        return through_values(args, [jaxpr], run)

    def abstract(self, *avals: Any, jaxpr: ClosedJaxpr, name: str = "", **params: Any) -> list[Any]:
        expected = jaxpr.in_avals
        if len(avals) != len(expected) or not all(map(same_type, avals, expected)):
            raise TypeError(f"{name} was traced for arguments of types {expected}, but got {list(avals)}.")
        return jaxpr.out_avals

    def effects(self, *avals: Any, jaxpr: ClosedJaxpr, **params: Any) -> frozenset[Any]:
        return jaxpr.effects

    def evaluate(self, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        return hooks.execute(jaxpr, args)

    def expand(self, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        return jaxpr(*args)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, **params: Any) -> Any:
        nonzeros = ad.nonzero_flags(tangents)
        derived, nonzeros_out = ad.jvp_jaxpr(jaxpr, nonzeros, False)
        results = self.bind(*primals, *select(nonzeros, tangents), jaxpr=derived, **params)
        outputs, given = split_list(results, len(nonzeros_out))
        return outputs, ad.with_zeros(outputs, nonzeros_out, given)

    def partial_eval(self, trace: pe.JaxprTrace, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        unknowns = [trace.owns(x) for x in args]
        known, unknown, unknowns_out, residual_avals = pe.partial_eval_jaxpr_nounits(jaxpr, unknowns, False)
        known, sources = forward_inputs(known, len(residual_avals), len(known.invars))
        known_args, unknown_args = partition(unknowns, args)
        results = self.bind(*known_args, jaxpr=known, **params) if known.outvars or known.effects else []
        known_outputs, computed = split_list(results, unknowns_out.count(False))
        fresh = iter(computed)
        residuals = [next(fresh) if source is None else known_args[source] for source in sources]
        staged = trace.stage(self, residuals + unknown_args, params | {"jaxpr": unknown})
        return merge(unknowns_out, known_outputs, staged)

    def transpose(self, cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        linear = [ad.is_undefined_primal(x) for x in args]
        nonzeros = ad.nonzero_flags(cotangents)
        transposed, nonzeros_out = ad.transpose_jaxpr(jaxpr, linear, nonzeros)
        results = self.bind(*partition(linear, args)[0], *select(nonzeros, cotangents), jaxpr=transposed, **params)
        nothing = [None] * len(args)
        return merge(linear, nothing, merge(nonzeros_out, nothing, results))

    def batch_axis(
        self,
        axis_data: batching.AxisData,
        args: Sequence[Any],
        dims: Sequence[Any],
        *,
        jaxpr: ClosedJaxpr,
        **params: Any,
    ) -> Any:
        batched, dims_out = batching.batch_jaxpr2(jaxpr, axis_data, dims)
        return self.bind(*args, jaxpr=batched, **params), dims_out

    def dce(self, used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
        return pe.dce_call(used_outputs, eqn, "jaxpr")


jit_p = Jit("jit")


@memoised
def dependent_outputs(jaxpr: ClosedJaxpr, flagged: Sequence[bool], possibly: bool) -> list[bool]:
    """Which outputs depend on a flagged input, looking inside calls but inside no other primitive.

    With `possibly` the answer errs towards yes, and effects count as flagged inputs; otherwise it errs towards no.
    """
    reached = set(select(flagged, jaxpr.invars))
    for eqn in jaxpr.eqns:
        if possibly and eqn.effects:
            reached.update(eqn.outvars)
        elif reached.isdisjoint(eqn.invars):
            continue
        elif eqn.primitive is jit_p:
            inside = dependent_outputs(eqn.params["jaxpr"], [atom in reached for atom in eqn.invars], possibly)
            reached.update(select(inside, eqn.outvars))
        elif possibly or eqn.primitive not in pe.custom_partial_eval_rules:
            reached.update(eqn.outvars)
    return [atom in reached for atom in jaxpr.outvars]
