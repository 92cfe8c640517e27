"""Counting the work in a function."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from cotan._core.jaxpr import Jaxpr, JaxprEqn, jaxprs_in_params
from cotan._transforms.jit import make_jaxpr

_TRANSCENDENTAL = frozenset(
    "acos acosh asin asinh atan atan2 atanh cos cosh erf erf_inv erfc exp exp2 expm1 log log1p logistic pow rsqrt sin "
    "sinh sqrt tan tanh".split()
)


@dataclasses.dataclass(frozen=True)
class CostEstimate:
    """The work in one call of a kernel."""

    flops: int
    transcendentals: int
    bytes_accessed: int
    remote_bytes_transferred: int = 0


def _of_equation(eqn: JaxprEqn) -> collections.Counter[str]:
    name, size = eqn.primitive.name, sum(var.aval.size for var in eqn.outvars)
    if inner := list(map(_of_jaxpr, jaxprs_in_params(eqn.params))):
        counts = max(inner, key=collections.Counter.total) if name == "cond" else sum(inner, collections.Counter())
        return collections.Counter({kind: count * eqn.params.get("length", 1) for kind, count in counts.items()})
    if name == "dot_general":
        depth = math.prod(eqn.invars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
        return collections.Counter(flops=2 * size * depth)
    if name in _TRANSCENDENTAL:
        return collections.Counter(transcendentals=size)
    return collections.Counter(flops=size if getattr(eqn.primitive, "elementwise", False) else 0)


def _of_jaxpr(jaxpr: Jaxpr) -> collections.Counter[str]:
    return sum(map(_of_equation, jaxpr.eqns), collections.Counter())


def estimate_cost(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> CostEstimate:
    """The products and elementwise operations in `fun(*args, **kwargs)`, and the bytes of its arguments and results."""
    jaxpr = make_jaxpr(fun)(*args, **kwargs)
    counts = _of_jaxpr(jaxpr.jaxpr)
    return CostEstimate(
        counts["flops"], counts["transcendentals"], sum(x.nbytes for x in jaxpr.in_avals + jaxpr.out_avals)
    )
