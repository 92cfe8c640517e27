"""Rules for calls, loops, branches and calls into Python.

Loops and branches that have effects pass on `Writer.order` as one more value, which keeps their callbacks in order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends.xla import syntax
from cotan._backends.xla.writer import Value, Writer, rule, unsupported
from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import split_list
from cotan.lax import _formula as F
from cotan.lax._formula import Term
from cotan.lax._typed import cast, index_dtype

_ORDER = ShapedArray((), dtypes.bool_)


@rule("jit", "custom_jvp_call", "custom_vjp_call")
def _call(w: Writer, out: list[ShapedArray], *args: Value, **params: Any) -> Any:
    return w.walk(params.get("jaxpr") or params["call_jaxpr"], args)


def _loop(w: Writer, test: Callable[..., Any], step: Callable[..., Any], state: list[Any], ordered: bool) -> list[Any]:
    """`while test(state[0]): state = step(*state)`."""
    initial = list(map(w.value, state + [w.order] * ordered))
    avals = [x.aval for x in initial]

    def body(*carries: Value) -> list[Any]:
        if ordered:
            w.order = carries[-1]
        results = step(*carries[: len(state)])
        return results + [w.order] * ordered

    regions = [w.region(lambda first, *rest: [test(first)], avals), w.region(body, avals, isolated=False)]
    results = w.op("while", *initial, out=avals, regions=regions)
    if ordered:
        w.order = results.pop()
    return results


@rule("scan")
def _scan(w: Writer, out: list[ShapedArray], *args: Value, jaxpr: ClosedJaxpr, length: int, **params: Any) -> Any:
    consts, initial, xs = split_list(args, params["num_consts"], params["num_carry"])
    stacks = [w.filled(aval, 0) for aval in out[len(initial) :]]
    if length == 0:
        return initial + stacks

    def step(count: Value, *carries: Value) -> list[Any]:
        at = (length - 1 - Term(count)).value if params["reverse"] else count

        def corner(x: Value) -> list[Any]:
            return [at] + [w.filled(count.aval, 0)] * (x.ndim - 1)

        def row(x: Value) -> Any:
            return lax.squeeze(lax.dynamic_slice_p.bind(x, *corner(x), slice_sizes=(1, *x.shape[1:])), (0,))

        carried, stacks = split_list(carries, len(initial))
        carried, ys = split_list(w.walk(jaxpr, [*consts, *carried, *map(row, xs)]), len(initial))
        filled = [lax.dynamic_update_slice_p.bind(x, lax.expand_dims(y, (0,)), *corner(x)) for x, y in zip(stacks, ys)]
        return [(Term(count) + 1).value, *carried, *filled]

    state = [w.filled(ShapedArray((), index_dtype(length)), 0), *initial, *stacks]
    return _loop(w, lambda count: (Term(count) < length).value, step, state, bool(jaxpr.effects))[1:]


@rule("while")
def _while(w: Writer, out: Any, *args: Value, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, **params: Any) -> Any:
    """The test is carried, so it may have effects. Under `vmap`, lanes whose test has failed keep their values."""
    test_consts, step_consts, initial = split_list(args, params["cond_nconsts"], params["body_nconsts"])

    def with_test(carries: list[Any]) -> list[Any]:
        (active,) = map(w.value, w.walk(cond_jaxpr, test_consts + carries))
        return [lax.reduce_or(active, range(active.ndim)), *[active] * bool(active.ndim), *carries]

    def step(*state: Value) -> list[Any]:
        tests, old = split_list(state, len(state) - len(initial))
        new = w.walk(body_jaxpr, step_consts + old)
        if len(tests) > 1:
            new = [lax.select(w.broadcast(tests[1], y.shape), x, y) for x, y in zip(new, old)]
        return with_test(new)

    results = _loop(w, lambda going: going, step, with_test(initial), bool(cond_jaxpr.effects or body_jaxpr.effects))
    return results[len(results) - len(initial) :]


@rule("cond")
def _cond(w: Writer, out: Any, index: Value, *args: Value, branches: Sequence[ClosedJaxpr], **params: Any) -> Any:
    ordered = any(branch.effects for branch in branches)

    def region(branch: ClosedJaxpr) -> str:
        return w.region(lambda: w.walk(branch, args) + [w.order] * ordered, [], isolated=False)

    # StableHLO takes the last branch for an index that is too large, but also for a negative one.
    chosen = F.maximum(Term(cast(index, dtypes.int32)), 0).value
    results = w.op("case", chosen, out=out + [_ORDER] * ordered, regions=list(map(region, branches)))
    if ordered:
        w.order = results.pop()
    return results


@rule("host_call")
def _host_call(
    w: Writer, out: Any, *args: Value, function: Callable[..., Any], call_effects: Any, **params: Any
) -> Any:
    if not w.calls_python:
        raise unsupported(
            f"The primitive '{w.expanding[0] if w.expanding else 'host_call'}' calls Python, which a program on this "
            "device cannot do. Return the values from the jitted function, and print or check them outside it."
        )
    ordered = bool(call_effects)
    inputs, avals = [*args, *[w.value(w.order)] * ordered], out + [_ORDER] * ordered

    def call(*values: np.ndarray) -> list[Any]:
        return [*function(*values[: len(args)]), *values[len(args) :]]

    def row_major(avals: Sequence[ShapedArray]) -> str:
        orders = [syntax.listed(reversed(range(x.ndim))) if x.ndim else "" for x in avals]
        return syntax.listed(f"dense<{order}> : tensor<{x.ndim}xindex>" for order, x in zip(orders, avals))

    w.callbacks.append((call, [x.aval for x in inputs], avals))
    results = w.op(
        "custom_call",
        *inputs,
        out=avals,
        call_target_name=syntax.string("xla_ffi_python_cpu_callback"),
        api_version="4 : i32",
        backend_config=f"{{index = {len(w.callbacks) - 1} : ui64}}",
        has_side_effect=ordered,
        operand_layouts=row_major([x.aval for x in inputs]),
        result_layouts=row_major(avals),
    )
    if ordered:
        w.order = results.pop()
    return results


@rule("foreign_call")
def _foreign_call(w: Writer, out: Any, *args: Value, function: Any, **params: Any) -> Any:
    name = w.expanding[-1] if w.expanding else function.name
    raise unsupported(
        f"The primitive '{name}' has no lowering to StableHLO, because it calls {function.name} in {function.module}. "
        "Compute it outside this program, on arrays that device_put has moved to devices('cpu')[0]."
    )
