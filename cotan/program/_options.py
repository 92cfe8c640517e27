"""The options of staged lowering, and the one that changes the jaxpr."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cotan._backends.cpu.target import MAX_THREADS
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, map_equations
from cotan._core.source import with_user_line
from cotan.lax import optimization_barrier_p

LIBRARY_OPERATIONS = frozenset(("scatter-add", "sparse_cross_entropy"))


@dataclasses.dataclass(frozen=True)
class CompileOptions:
    """How to compile.

    `cpu` is "host" or a name such as "x86-64-v3" or "neoverse-n1", and `threads` is how many to plan for (by default,
    as many as `jit` would). `capability` is the GPU's, such as 80. With `library_kernels`, each scatter-add and
    cross-entropy keeps kernels of its own, which depend only on its types, rather than fuse with its neighbours.
    """

    cpu: str = "host"
    threads: int | None = None
    capability: int = 90
    library_kernels: bool = False

    def __post_init__(self) -> None:
        if self.threads is not None and not (type(self.threads) is int and 1 <= self.threads <= MAX_THREADS):
            raise ValueError(with_user_line(f"threads must be from 1 to {MAX_THREADS}, or None, not {self.threads!r}."))


def _barrier(invars: Sequence[Any], outvars: Sequence[Var], eqn: JaxprEqn) -> JaxprEqn:
    return JaxprEqn(invars, outvars, optimization_barrier_p, {}, source_info=eqn.source_info)


def _isolated(eqn: JaxprEqn) -> list[JaxprEqn]:
    if eqn.primitive.name not in LIBRARY_OPERATIONS:
        return [eqn]
    operands, results = ([Var(x.aval) for x in side] for side in (eqn.invars, eqn.outvars))
    kept = eqn.replace(invars=operands, outvars=results)
    return [_barrier(eqn.invars, operands, eqn), kept, _barrier(results, eqn.outvars, eqn)]


def with_library_kernels(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr with a barrier on both sides of each library operation, so that nothing fuses with it."""
    return map_equations(jaxpr, _isolated)
