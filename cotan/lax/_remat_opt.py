"""`remat_opt`: a `custom_vjp` forward rule that gives way to the plain function when its residuals are unused."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.array import typeof
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn
from cotan._core.lists import negated, select
from cotan._core.staging import hoist_tracers, trace_to_jaxpr
from cotan.interpreters import partial_eval as pe
from cotan.lax._builtin import Builtin
from cotan.lax._call import jit_p


class RematOpt(Builtin):
    """Runs `fwd_jaxpr`, whose leading outputs `fun_jaxpr` computes from the same inputs."""

    multiple_results = True
    cache_types = False

    def expand(self, *args: Any, fwd_jaxpr: ClosedJaxpr, fun_jaxpr: ClosedJaxpr) -> list[Any]:
        return fwd_jaxpr(*args)

    def dce(self, used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn]:
        count = len(eqn.params["fun_jaxpr"].outvars)
        if any(used_outputs[count:]) or eqn.effects:
            return [True] * len(eqn.invars), eqn
        jaxpr, used = pe.dce_closed_jaxpr(eqn.params["fun_jaxpr"], used_outputs[:count])
        invars, outvars = select(used, eqn.invars), select(used_outputs, eqn.outvars)
        return used, eqn.replace(
            primitive=jit_p, invars=invars, outvars=outvars, params={"jaxpr": jaxpr, "name": "primal"}
        )


remat_opt_p = RematOpt("remat_opt")


def forward_or_primal(forward: Callable[..., Any], primal: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    """`forward(*args)`, in a form that dead-code removal can replace by `primal(*args)`."""
    counts = []

    def both(*inputs: Any) -> list[Any]:
        results = forward(*inputs)
        counts.append(len(results))
        return [*results, *primal(*inputs)]

    # One trace gives the two programs the same inputs, closed-over ones included.
    jaxpr, tracers = hoist_tracers(*trace_to_jaxpr(both, [typeof(x) for x in args]))
    if jaxpr.effects:
        return forward(*args)
    from_forward = [position < counts[0] for position in range(len(jaxpr.outvars))]
    fwd_jaxpr = pe.dce_closed_jaxpr(jaxpr, from_forward, True)[0]
    fun_jaxpr = pe.dce_closed_jaxpr(jaxpr, negated(from_forward), True)[0]
    return remat_opt_p.bind(*tracers, *args, fwd_jaxpr=fwd_jaxpr, fun_jaxpr=fun_jaxpr)
