"""Taylor-mode differentiation: derivatives of any order along a curve, at a cost that is polynomial in the order.

No primitive needs a rule of its own. Each value's derivative is another value of the same trace, which the JVP rule
makes on demand. Equal operations are shared, so the derivative of `exp(x)` uses `exp(x)` itself and the work does not
double with each order, as it does when `jvp` is nested.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.array import to_array, typeof
from cotan._core.source import with_user_line
from cotan._core.trace import Trace, Tracer, concrete_numpy, concrete_value, set_current_trace, state
from cotan._core.tree import tree_flatten
from cotan._core.typing import Params
from cotan._transforms.boundary import api_boundary
from cotan.interpreters import ad
from cotan.lax._call import Jit

__all__ = ["jet"]


class _Step:
    """One operation. `derivatives` has one for each of its outputs, once they have been asked for."""

    def __init__(self, primitive: Any, args: Sequence[Any], params: Params, derivatives: Any = None) -> None:
        self.primitive, self.args, self.params, self.derivatives = primitive, args, params, derivatives


class _JetTracer(Tracer):
    """A point on a curve: output number `position` of `step`."""

    __slots__ = ("primal", "step", "position")

    def __init__(self, trace: "_JetTrace", primal: Any, step: _Step, position: int) -> None:
        self._trace, self.primal, self.step, self.position, self.aval = trace, primal, step, position, typeof(primal)

    def to_concrete_value(self) -> Any:
        return concrete_value(self.primal)


class _JetTrace(Trace):
    def __init__(self, parent: Trace) -> None:
        self.parent_trace, self.staging = parent, parent.staging
        self.made: list[Any] = []  # every tracer, each after those that it depends on
        self.results: dict[Any, tuple[Any, Any]] = {}  # holding the arguments keeps their ids from being reused
        self.differentiating = False

    def owns(self, x: Any) -> bool:
        return type(x) is _JetTracer and x._trace is self

    def value(self, x: Any) -> Any:
        return x.primal if self.owns(x) else x

    def process_custom_vjp_call(
        self, primitive: Any, function: Any, rule: Any, _: Any, args: Any, **options: Any
    ) -> Any:
        return function.call_wrapped(*args)  # the rule is for reverse mode

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: Params) -> Any:
        if not any(map(self.owns, args)):
            return primitive.bind_with_trace(self.parent_trace, args, params)
        if isinstance(primitive, Jit):
            return params["jaxpr"](*args)
        key = (primitive, *map(_identity, args), *[(name, _identity(value)) for name, value in params.items()])
        if self.differentiating and key in self.results:
            return self.results[key][0]
        result = primitive.bind_with_trace(self.parent_trace, list(map(self.value, args)), params)
        step = _Step(primitive, args, params)
        outputs = result if primitive.multiple_results else [result]
        outputs = [_JetTracer(self, x, step, i) if typeof(x).kind in "fc" else x for i, x in enumerate(outputs)]
        self.made += outputs
        self.results[key] = outputs if primitive.multiple_results else outputs[0], step
        return self.results[key][0]

    def derivative(self, x: Any) -> Any:
        if not self.owns(x):
            return x if type(x) is ad.Zero else ad.Zero.from_primal_value(x)
        step = x.step
        if step.derivatives is None:
            tangents = list(map(self.derivative, step.args))
            if all(type(t) is ad.Zero for t in tangents):
                return ad.Zero.from_primal_value(x)
            if step.primitive not in ad.primitive_jvps:
                raise NotImplementedError(
                    with_user_line(f"Differentiation rule for '{step.primitive}' not implemented.")
                )
            found = ad.primitive_jvps[step.primitive](step.args, tangents, **step.params)[1]
            step.derivatives = found if step.primitive.multiple_results else [found]
        return step.derivatives[x.position]

    def curve(self, terms: Sequence[Any]) -> Any:
        """An input with this value and these derivatives. Those after them are never asked for."""
        point = terms[-1]
        for term in reversed(terms[:-1]):
            point = _JetTracer(self, term, _Step(None, (), {}, [point]), 0)
        return point


def _identity(x: Any) -> Any:
    """What tells an argument or a parameter from others. Rules make their scalars anew, so those go by value."""
    if hasattr(x, "aval"):
        known = None if x.aval.shape else concrete_numpy(x)
        return id(x) if known is None else (x.aval, known.tobytes())
    try:
        hash(x)
    except TypeError:
        return id(x)
    return type(x), x


def _terms(primal: Any, series: Sequence[Any], factorial_scaled: bool) -> list[Any]:
    terms = [to_array(x) for x in (primal, *series)]
    if any(x.shape != terms[0].shape for x in terms):
        raise ValueError(with_user_line(f"jet needs terms of one shape, but got {[x.shape for x in terms]}."))
    if terms[0].aval.kind not in "fc":
        return terms[:1]
    terms = [x if x.dtype == terms[0].dtype else x.astype(terms[0].dtype) for x in terms]
    return terms if factorial_scaled else [x * float(math.factorial(order)) for order, x in enumerate(terms)]


@api_boundary
def jet(
    fun: Callable[..., Any], primals: Sequence[Any], series: Sequence[Sequence[Any]], factorial_scaled: bool = True
) -> tuple[Any, Any]:
    """`fun(*primals)` and a list of its derivatives along the curve through `primals` whose derivatives are `series`.

    Without `factorial_scaled`, both sets of terms are Taylor coefficients: the k-th derivative divided by k factorial.
    """
    if len({len(terms) for terms in series}) != 1 or len(primals) != len(series):
        raise ValueError(with_user_line("jet terms have inconsistent lengths for different arguments."))
    if any(tree_flatten(x)[1].nodes != (None,) for x in (*primals, *[term for terms in series for term in terms])):
        raise ValueError(with_user_line("Each primal value and each term given to jet must be an array."))
    trace = _JetTrace(state.trace)
    inputs = [trace.curve(_terms(x, terms, factorial_scaled)) for x, terms in zip(primals, series)]
    try:
        with set_current_trace(trace):
            outputs, out_tree = tree_flatten(fun(*inputs))
            trace.differentiating = True
            # Taking every value to the next order in turn keeps the recursion shallow, however long the program is.
            current, orders = [*_needed(trace, outputs), *outputs], []
            for _ in series[0]:
                current = list(map(trace.derivative, current))
                orders.append(current[len(current) - len(outputs) :])
    finally:
        trace.ended = True

    def term(order: int, x: Any, primal: Any) -> Any:
        x = ad.zeros_like_aval(typeof(primal)) if type(x) is ad.Zero else trace.value(x)
        return x if factorial_scaled else x / float(math.factorial(order))

    results = [[term(k, found[i], x) for k, found in enumerate(orders, 1)] for i, x in enumerate(outputs)]
    return out_tree.unflatten(map(trace.value, outputs)), out_tree.unflatten(results)


def _needed(trace: _JetTrace, outputs: Sequence[Any]) -> list[Any]:
    """The tracers that the outputs depend on, in the order in which they were made."""
    wanted, needed = set(map(id, outputs)), []
    for x in reversed(trace.made):
        if id(x) in wanted and trace.owns(x):
            needed.append(x)
            wanted.update(map(id, x.step.args))
    return needed[::-1]
