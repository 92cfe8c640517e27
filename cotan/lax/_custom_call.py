"""Calls that carry a user's derivative: the primitives behind `custom_jvp` and `custom_vjp`.

A call holds a flat Python function and a rule. It stays in that form until it has to be recorded, so that eager
differentiation sees concrete values. Recording traces the function; the rule runs only when it is differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from cotan._core import errors
from cotan._core.array import typeof
from cotan._core.avals import unmapped_aval
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import select, split_list
from cotan._core.source import with_user_line
from cotan._core.staging import hoist_tracers, trace_to_jaxpr
from cotan._core.trace import Tracer, TraceTag, eval_trace, reopened, set_current_trace, state
from cotan._core.tree import tree_flatten
from cotan._core.typing import Params
from cotan.interpreters import ad, batching
from cotan.interpreters import partial_eval as pe
from cotan.interpreters._tracing import trace_tree
from cotan.lax._bodies import check_types
from cotan.lax._builtin import Builtin

_CLOSED_OVER = (
    "A function with a custom derivative cannot be differentiated with respect to a value that it closes over. "
    "Pass the value as an argument (jax.closure_convert can do it for you), or apply lax.stop_gradient to it."
)
Backward = Callable[[Sequence[Any], Sequence[Any]], list[Any]]  # (residuals, cotangents) -> a cotangent per input


class FlatFunction:
    """The function of a call. `jaxpr` is its trace, once there is one."""

    __slots__ = ("call_wrapped", "jaxpr", "num_consts")

    def __init__(self, function: Callable[..., Any], jaxpr: ClosedJaxpr | None = None, num_consts: int = 0) -> None:
        self.call_wrapped, self.jaxpr, self.num_consts = function, jaxpr, num_consts


class Batch:
    """One `vmap` of a call. Whichever of the function and the rule runs first settles the outputs' batch axes."""

    def __init__(self, axis_data: batching.AxisData, dims: Sequence[Any], tag: TraceTag | None) -> None:
        self.axis_data, self.dims, self.tag = axis_data, list(dims), tag
        self.out_dims: list[Any] | None = None

    def run(
        self, function: Callable[..., Any], args: Sequence[Any], dims: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        # The same tag makes the trace recognise batched values that the function closes over.
        return batching.batch_with_zeros(function, self.axis_data, args, dims, self.tag)

    def settle(self, values: Sequence[Any], dims: Sequence[Any]) -> list[Any]:
        if self.out_dims is None:
            self.out_dims = list(dims)
        if any(wanted is None and dim is not None for dim, wanted in zip(dims, self.out_dims)):
            raise ValueError(
                with_user_line(
                    "Under vmap, a custom derivative gives a different result for each example, but the function "
                    "itself gives one for all. Make that output of the function depend on the mapped argument."
                )
            )
        return batching.match_axes(self.axis_data, dims, self.out_dims, values)

    def backward(self, backward: Backward, residual_dims: Sequence[Any]) -> Backward:
        def flat(*args: Any) -> list[Any]:
            return backward(*split_list(args, len(residual_dims)))

        def batched(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            results, dims = self.run(flat, [*residuals, *cotangents], [*residual_dims, *(self.out_dims or ())])
            return batching.match_axes(self.axis_data, dims, self.dims, results, sum_match=True)

        return batched


class Closure:
    """The tracers that a recorded function closed over. Its rule may use them after their trace has ended."""

    def __init__(self, tracers: Sequence[Any]) -> None:
        self.tracers = tracers

    def call(self, values: Sequence[Any], function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, on pytrees, with `values` in place of the tracers."""
        leaves, in_tree = tree_flatten(args)
        with reopened(x._trace.main for x in self.tracers if isinstance(x, Tracer)):
            jaxpr, captured, out_tree = trace_tree(function, in_tree, [typeof(x) for x in leaves], "a custom rule")
        current = {id(tracer): value for tracer, value in zip(self.tracers, values, strict=True)}
        return out_tree.unflatten(jaxpr(*[current.get(id(x), x) for x in captured], *leaves))


class Rule:
    """A flat derivative rule. Its tangents and cotangents may be `Zero`."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name

    def __repr__(self) -> str:
        return self.name

    def differentiate(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        raise NotImplementedError

    def batched(self, batch: Batch) -> "Rule":
        raise NotImplementedError

    def closed_over(self, closure: Closure, jaxpr: ClosedJaxpr) -> "Rule":
        """This rule for `jaxpr`, whose leading inputs stand for the closure."""
        raise NotImplementedError


class ForwardRule(Rule):
    """`function(primals, tangents)` gives the outputs and their tangents."""

    def differentiate(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return self.function(primals, tangents)

    def batched(self, batch: Batch) -> Rule:
        def flat(*args: Any) -> list[Any]:
            outputs, tangents = self.function(*split_list(args, len(batch.dims)))
            return [*outputs, *tangents]

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results, dims = batch.run(flat, [*primals, *tangents], batch.dims * 2)
            count = len(results) // 2
            if batch.out_dims is None:
                batch.out_dims = [dims[count + i] if dims[i] is None else dims[i] for i in range(count)]
            return batch.settle(results[:count], dims[:count]), batch.settle(results[count:], dims[count:])

        return ForwardRule(jvp, self.name)

    def closed_over(self, closure: Closure, jaxpr: ClosedJaxpr) -> Rule:
        count = len(closure.tracers)

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            outputs, from_rule = closure.call(primals[:count], self.function, primals[count:], tangents[count:])
            if all(type(t) is ad.Zero for t in tangents[:count]):
                return outputs, from_rule
            # The rule says nothing about what the function closes over, so that part comes from the function.
            from_closure = ad.jvp_flat(
                lambda *closed: jaxpr(*closed, *primals[count:]), primals[:count], tangents[:count]
            )
            return outputs, list(map(ad.add_tangents, from_rule, from_closure[1]))

        return ForwardRule(jvp, self.name)


class ReverseRule(Rule):
    """`function(primals, perturbed)` gives the outputs, the residuals and a `Backward` function."""

    def differentiate(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        perturbed = tuple(type(t) is not ad.Zero for t in tangents)
        outputs, residuals, backward = self.function(primals, perturbed)

        def pull_back(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            return select(perturbed, backward(residuals, cotangents))

        out_avals = tuple(typeof(x).to_tangent_aval() for x in outputs)
        return outputs, custom_lin_p.bind(
            *residuals, *select(perturbed, tangents), num_res=len(residuals), bwd=pull_back, out_avals=out_avals
        )

    def batched(self, batch: Batch) -> Rule:
        def forward(primals: Sequence[Any], perturbed: Sequence[bool]) -> tuple[list[Any], list[Any], Backward]:
            found: list[Any] = []

            def flat(*args: Any) -> list[Any]:
                outputs, residuals, backward = self.function(args, perturbed)
                found.extend((len(outputs), backward))
                return [*outputs, *residuals]

            results, dims = batch.run(flat, primals, batch.dims)
            count, backward = found
            return batch.settle(results[:count], dims[:count]), results[count:], batch.backward(backward, dims[count:])

        return ReverseRule(forward, self.name)

    def closed_over(self, closure: Closure, jaxpr: ClosedJaxpr) -> Rule:
        count = len(closure.tracers)

        def forward(primals: Sequence[Any], perturbed: Sequence[bool]) -> tuple[list[Any], list[Any], Backward]:
            if any(perturbed[:count]):
                raise errors.UnexpectedTracerError(with_user_line(_CLOSED_OVER))
            closed = list(primals[:count])
            zeros = [ad.Zero.from_primal_value(x) for x in closed]
            found = []

            def arrays_only(*args: Any) -> tuple[list[Any], list[Any]]:
                outputs, residuals, inner_backward = self.function(args, perturbed[count:])
                found.append(inner_backward)
                return outputs, residuals

            def backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
                return zeros + closure.call(residuals[:count], found[0], residuals[count:], cotangents)

            outputs, residuals = closure.call(closed, arrays_only, *primals[count:])
            return outputs, [*closed, *residuals], backward

        return ReverseRule(forward, self.name)


class CustomCall(Builtin):
    """Bound with `subfuns=(function, rule)`; recorded with `call_jaxpr`, `rule` and `num_consts`."""

    multiple_results = True
    cache_types = False
    has_closures = True

    def get_bind_params(self, params: Params) -> Params:
        if "subfuns" in params:
            return params
        jaxpr = params["call_jaxpr"]
        return {"subfuns": (FlatFunction(jaxpr, jaxpr, params["num_consts"]), params["rule"])}

    def _parts(self, params: Params) -> tuple[FlatFunction, Rule]:
        return self.get_bind_params(params)["subfuns"]

    def bind(self, *args: Any, **params: Any) -> Any:
        trace = state.trace
        function, rule = self._parts(params)
        if trace is eval_trace:
            return function.call_wrapped(*args)
        if isinstance(trace, (ad.JVPTrace, pe.JaxprTrace)):
            return trace.process_primitive(self, args, params)
        if isinstance(trace, batching.BatchTrace):
            pairs = [trace.to_batch_info(x) for x in args]
            batch = Batch(trace.axis_data, [dim for _, dim in pairs], trace.tag)
            with set_current_trace(trace.parent_trace):
                return list(map(trace.wrap, *self._bind_batched(batch, [x for x, _ in pairs], function, rule)))
        if (process := getattr(trace, f"process_{self.name}", None)) is not None:
            return self._process_elsewhere(process, function, rule, args)
        if not trace.staging and not any(isinstance(x, Tracer) for x in args):
            return function.call_wrapped(*args)
        return trace.process_primitive(self, *self._recorded(function, rule, args))

    def _process_elsewhere(self, process: Callable[..., Any], function: FlatFunction, rule: Rule, args: Any) -> Any:
        """Hand the call to a user's own trace, in the way that JAX does."""
        if isinstance(rule, ForwardRule):
            return process(self, function, rule, args, symbolic_zeros=False)
        return process(self, function, rule, None, args, out_trees=None, symbolic_zeros=False)

    def _recorded(self, function: FlatFunction, rule: Rule, args: Sequence[Any]) -> tuple[list[Any], Params]:
        """The arguments and parameters of an equation."""
        avals = [typeof(x) for x in args]
        jaxpr = function.jaxpr
        tracers: list[Any] = []
        if jaxpr is None or jaxpr.in_avals != avals:
            jaxpr, tracers = hoist_tracers(*trace_to_jaxpr(function.call_wrapped, avals))
        if tracers:
            rule = rule.closed_over(Closure(tracers), jaxpr)
        return [*tracers, *args], {"call_jaxpr": jaxpr, "rule": rule, "num_consts": function.num_consts + len(tracers)}

    def abstract(self, *avals: Any, call_jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        check_types(self.name, avals, call_jaxpr.in_avals)
        return call_jaxpr.out_avals

    def effects(self, *avals: Any, call_jaxpr: ClosedJaxpr, **params: Any) -> frozenset[Any]:
        return call_jaxpr.effects

    def expand(self, *args: Any, **params: Any) -> list[Any]:
        return self._parts(params)[0].call_wrapped(*args)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
        try:
            return self._parts(params)[1].differentiate(primals, tangents)
        except errors.UnexpectedTracerError as error:
            if _CLOSED_OVER not in str(error):
                error.add_note(_CLOSED_OVER)
            raise

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        return self._bind_batched(Batch(axis_data, dims, None), args, *self._parts(params))

    def _bind_batched(self, batch: Batch, args: Sequence[Any], function: FlatFunction, rule: Rule) -> tuple[Any, Any]:
        def batched(*values: Any) -> list[Any]:
            return batch.settle(*batch.run(function.call_wrapped, values, batch.dims))

        outputs = self.bind(*args, subfuns=(FlatFunction(batched, None, function.num_consts), rule.batched(batch)))
        return outputs, batch.out_dims

    def partial_eval(self, trace: pe.JaxprTrace, *args: Any, **params: Any) -> list[Any]:
        inputs, recorded = self._recorded(*self._parts(params), args)
        jaxpr = recorded["call_jaxpr"]
        if all(pe.partial_eval_jaxpr_nounits(jaxpr, [trace.owns(x) for x in inputs], False)[2]):
            return trace.stage(self, inputs, recorded)
        # Outputs that can be known have to be, and the rule does not apply to half of a call.
        with set_current_trace(trace):
            return jaxpr(*inputs)

    def transpose(self, cotangents: Sequence[Any], *args: Any, call_jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        return ad.transpose_function(call_jaxpr, args, cotangents)


custom_jvp_call_p = CustomCall("custom_jvp_call")
custom_vjp_call_p = CustomCall("custom_vjp_call")


class CustomLinear(Builtin):
    """The tangent map of a `custom_vjp` function, from residuals and tangents. Only its transpose is known."""

    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, out_avals: Sequence[Any], **params: Any) -> list[Any]:
        return list(out_avals)

    def expand(self, *args: Any, **params: Any) -> NoReturn:
        raise TypeError(
            with_user_line(
                "can't apply forward-mode autodiff (jvp) to a custom_vjp function. "
                "Use reverse mode (grad, vjp or jacrev), or define the derivative with custom_jvp."
            )
        )

    def transpose(self, cotangents: Sequence[Any], *args: Any, num_res: int, bwd: Backward, **params: Any) -> list[Any]:
        return [None] * num_res + bwd(args[:num_res], cotangents)

    def batch(
        self, args: Sequence[Any], dims: Sequence[Any], *, num_res: int, bwd: Backward, out_avals: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        size = batching.batch_size(args, dims)
        batch = Batch(batching.AxisData(None, size), dims[num_res:], None)
        batch.out_dims = [0] * len(out_avals)
        stacked = tuple(unmapped_aval(size, 0, aval) for aval in out_avals)
        return self.bind(
            *args, num_res=num_res, bwd=batch.backward(bwd, dims[:num_res]), out_avals=stacked
        ), batch.out_dims


custom_lin_p = CustomLinear("custom_lin")
ad.user_transposes.add(custom_lin_p)
