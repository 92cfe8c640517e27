"""`optimization_barrier`: an identity that the compiler does not see through."""

from collections.abc import Sequence
from typing import Any

from cotan._core.lists import merge, negated, select
from cotan._core.tree import tree_flatten
from cotan._core.typing import PyTree
from cotan.interpreters import ad
from cotan.lax._builtin import Builtin

__all__ = ["optimization_barrier", "optimization_barrier_p"]


class OptimizationBarrier(Builtin):
    multiple_results = True

    def abstract(self, *avals: Any) -> list[Any]:
        return list(avals)

    def evaluate(self, *args: Any) -> list[Any]:
        return list(args)

    def _pass_through(self, wanted: Sequence[bool], values: Sequence[Any]) -> list[Any]:
        others = select(negated(wanted), values)
        return merge(wanted, others, self.bind(*select(wanted, values)) if any(wanted) else [])

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return self.bind(*primals), self._pass_through(ad.nonzero_flags(tangents), tangents)

    def transpose(self, cotangents: Sequence[Any], *args: Any) -> list[Any]:
        return self._pass_through(ad.nonzero_flags(cotangents), cotangents)

    def batch(self, args: Sequence[Any], dims: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        return self.bind(*args), dims


optimization_barrier_p = OptimizationBarrier("optimization_barrier")


def optimization_barrier(operand: PyTree, /) -> PyTree:
    """`operand`, hidden from the compiler: all of it is computed first, and later work is not merged with that."""
    leaves, tree = tree_flatten(operand)
    return tree.unflatten(optimization_barrier_p.bind(*leaves) if leaves else [])
