"""`Wide`, the base of special functions that compute in double precision, often with a loop."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import typeof
from cotan.interpreters import ad
from cotan.lax._elementwise import FLOAT, Elementwise, Rule, broadcast_shape
from cotan.lax._formula import Term, where
from cotan.lax._reductions import reduce_max
from cotan.lax._shapes import broadcast_to
from cotan.lax._traced_once import traced_once
from cotan.lax._while import while_loop


def repeat(count: Term, step: Callable[..., Sequence[Term]], *state: Term, backward: bool = False) -> list[Term]:
    """Apply `state = step(k, *state)` for k from 1 up to the largest `count`, or back down from there.

    Every element takes the same number of steps, so extra steps must do no harm. Counts are estimates made beforehand:
    a test of the terms would stop a series whose value is complete, but whose derivative is not.
    """
    shape = typeof(count.value).shape
    if 0 in shape:
        return list(state)
    count = where(count > 0, count, 0)  # NaN too
    last = Term(reduce_max(count.astype(dtypes.int32).value, tuple(range(len(shape)))))

    def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        done = Term(carry[0])
        k = last - done if backward else done + 1
        return (done + 1).value, *[x.value for x in step(k.astype(count.dtype), *map(Term, carry[1:]))]

    start = (last.like(0).value, *[broadcast_to(x.value, shape) for x in state])
    return [Term(x) for x in while_loop(lambda carry: (Term(carry[0]) < last).value, body, start)[1:]]


def differentiate(formula: Rule, position: int) -> Rule:
    """The formula of a partial derivative, by forward mode. Untaken branches of `where` cannot spoil it."""

    def derivative(*terms: Term) -> Term:
        x = terms[position]
        one = broadcast_to(x.like(1).value, typeof(x.value).shape)

        def function(value: Any) -> list[Any]:
            return [formula(*terms[:position], Term(value), *terms[position + 1 :]).value]

        return Term(ad.instantiate_zeros(ad.jvp_flat(function, [x.value], [one])[1][0]))

    return derivative


class Wide(Elementwise):
    """A function whose formula is given float64 or complex128 operands of one shape. NaN in any gives NaN.

    Without `compute`, eager calls compile the formula. An operand without a derivative rule gets one from `smooth`, or
    else from the formula. That derivative is again a primitive, so reverse mode works to any order despite the loops.
    """

    def __init__(
        self,
        name: str,
        compute: Rule | None,
        formula: Rule,
        *derivatives: Rule | None,
        kinds: str = FLOAT,
        loops: bool = True,
        smooth: Rule | None = None,
    ) -> None:
        self.elementwise, self.smooth = not loops, smooth or formula
        self.partial = functools.cache(self._partial)
        if compute is None:
            self.reference = None  # type: ignore[assignment]
            self.evaluate = traced_once(self._expand, compile_from=0) if loops else None
        rules = [rule or functools.partial(self._by_partial, position) for position, rule in enumerate(derivatives)]
        super().__init__(name, [kinds] * len(rules), compute, *rules, formula=formula)  # type: ignore[arg-type]

    def reference(self, *values: np.ndarray, accuracy: Any = None, **params: Any) -> Any:
        undefined = functools.reduce(operator.or_, [x != x for x in values])
        return np.where(undefined, np.nan, super().reference(*values))

    def _partial(self, position: int) -> "Wide":
        formula, unknown = differentiate(self.smooth, position), [None] * len(self.kinds)
        return Wide(
            f"{self.name}_d{position}", None, formula, *unknown, kinds=self.kinds[0], loops=not self.elementwise
        )

    def _by_partial(self, position: int, tangent: Term, out: Term, *args: Term) -> Term:
        return tangent * Term(self.partial(position).bind(*[x.value for x in args]))

    def _expand(self, *args: Any, accuracy: Any = None, **params: Any) -> Any:
        avals = [typeof(x) for x in args]
        shape, wide = broadcast_shape(self.name, avals), dtypes.complex128 if avals[0].kind == "c" else dtypes.float64
        formula: Any = self.formula
        terms = [Term(broadcast_to(x, shape)).astype(wide) for x in args]
        out = where(functools.reduce(operator.or_, [x != x for x in terms]), math.nan, formula(*terms))
        return broadcast_to(out.astype(avals[0].dtype).value, shape)
