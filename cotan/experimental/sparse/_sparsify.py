"""`sparsify`: a trace in which a sparse array stands where a function expects a dense one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan._core import errors
from cotan._core.array import to_array, typeof
from cotan._core.jaxpr import ClosedJaxpr, memoised
from cotan._core.primitive import Primitive
from cotan._core.trace import Trace, Tracer, set_current_trace, state
from cotan._core.typing import Params
from cotan._transforms.jit import jit
from cotan.experimental.sparse._base import densified, is_sparse, refuse
from cotan.experimental.sparse._batched import Batched
from cotan.experimental.sparse._primitives import todense_p
from cotan.experimental.sparse._rules import RULES
from cotan.lax._call import jit_p
from cotan.tree_util import tree_flatten, tree_leaves, tree_map

# These are defined by other primitives, which have rules.
_EXPANDED = frozenset({"stack", "unstack", "split", "tile", "name", "device_put", "stage"})


class SparseTracer(Tracer):
    """A BCOO or BCSR array, as a function sees it under `sparsify`."""

    __slots__ = ("spvalue",)

    def __init__(self, trace: "SparseTrace", *, spvalue: Batched) -> None:
        self._trace, self.spvalue, self.aval = trace, spvalue, typeof(spvalue.data).update(shape=spvalue.shape)

    def todense(self) -> Any:
        """The same values as an ordinary array."""
        return todense(self)


class SparseTrace(Trace):
    def __init__(self, parent: Trace) -> None:
        self.parent_trace, self.staging = parent, parent.staging

    def owns(self, x: Any) -> bool:
        return isinstance(x, SparseTracer) and x._trace is self

    def wrap(self, x: Any) -> Any:
        return SparseTracer(self, spvalue=x) if isinstance(x, Batched) else x

    def unwrap(self, x: Any) -> Any:
        if isinstance(x, SparseTracer) and x._trace.ended:
            raise errors.leaked_tracer(x)
        return x.spvalue if self.owns(x) else x

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: Params) -> Any:
        if not any(map(self.owns, args)):
            return primitive.bind_with_trace(self.parent_trace, args, params)
        if primitive.name in _EXPANDED:
            return primitive.expand(*args, **params)
        if primitive.name == "custom_jvp_call":
            return params["call_jaxpr"](*args)
        if primitive.name == "remat2":
            return params["jaxpr"](*args)
        rule = RULES.get(primitive) or _CONTROL_RULES.get(primitive)
        if rule is None:
            refuse(
                NotImplementedError,
                f"sparse rule for {primitive} is not implemented; its result may be dense. Use `sparse.todense`.",
            )
        primitive.infer(list(map(typeof, args)), params)
        with set_current_trace(self.parent_trace):
            out = rule(*[self.unwrap(to_array(x)) for x in args], **params)
        return list(map(self.wrap, out)) if primitive.multiple_results else self.wrap(out)


def sparsify(f: Callable[..., Any], use_tracer: bool = False) -> Callable[..., Any]:
    """Make a function of dense arrays accept BCOO and BCSR arrays. Results stay sparse wherever they can.

    The function always runs on tracers, so `use_tracer` changes nothing.
    """

    def run(trace: SparseTrace, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map(trace.wrap, (args, kwargs), is_leaf=is_sparse)
        with set_current_trace(trace):
            return f(*args, **kwargs)

    @functools.wraps(f)
    def sparsified(*args: Any, **kwargs: Any) -> Any:
        current = state.trace
        if isinstance(current, SparseTrace) and any(map(current.owns, tree_leaves((args, kwargs)))):
            return run(current, args, kwargs)  # a closed-over sparse array meets one of an enclosing call
        trace = SparseTrace(current)
        try:
            return tree_map(trace.unwrap, run(trace, args, kwargs), is_leaf=is_sparse)
        finally:
            trace.ended = True

    return sparsified


def todense(arr: Any) -> Any:
    """An array of any sparse format, or a dense one, as a dense array. It works under `sparsify` too."""
    buffers, tree = tree_flatten(arr)
    return todense_p.bind(*buffers, tree=tree)


def _run(jaxpr: ClosedJaxpr, *args: Any) -> list[Any]:
    return sparsify(lambda *values: jaxpr(*values))(*args)


@memoised
def _compiled(jaxpr: ClosedJaxpr) -> Any:
    return jit(functools.partial(_run, jaxpr))


def _unflagged(values: Sequence[Any]) -> list[Any]:
    """The flags are part of a sparse array's type, which must not vary between steps or branches."""
    return [x._replace(indices_sorted=False, unique_indices=False) if is_sparse(x) else x for x in values]


def _next_carry(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    return _unflagged([x.todense() if is_sparse(x) and not is_sparse(before) else x for before, x in zip(old, new)])


def _while(*args: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> Any:
    start = cond_nconsts + body_nconsts
    return lax.while_loop(
        lambda carry: densified(_run(cond_jaxpr, *args[:cond_nconsts], *carry)[0]),
        lambda carry: _next_carry(carry, _run(body_jaxpr, *args[cond_nconsts:start], *carry)),
        _unflagged(args[start:]),
    )


def _scan(*args: Any, jaxpr: Any, num_consts: int, num_carry: int, length: int, reverse: bool, **params: Any) -> Any:
    consts, start, xs = args[:num_consts], args[num_consts : num_consts + num_carry], args[num_consts + num_carry :]

    def step(carry: list[Any], i: Any) -> Any:
        rows = [sparsify(lax.dynamic_index_in_dim)(x, i, 0, False) for x in xs]
        out = _run(jaxpr, *consts, *carry, *rows)
        return _next_carry(carry, out[:num_carry]), out[num_carry:]

    carry, ys = lax.scan(step, _unflagged(start), lax.iota("int32", length), reverse=reverse, unroll=params["unroll"])
    return carry + [y._replace(shape=(length, *y.shape)) if is_sparse(y) else y for y in ys]


def _cond(index: Any, *args: Any, branches: Any, **params: Any) -> Any:
    return lax.switch(densified(index), [lambda branch=branch: _unflagged(_run(branch, *args)) for branch in branches])


_CONTROL_RULES: dict[Primitive, Callable[..., Any]] = {
    jit_p: lambda *args, jaxpr, **params: _compiled(jaxpr)(*args),
    lax.while_p: _while,
    lax.scan_p: _scan,
    lax.cond_p: _cond,
}


def bcoo_conv_general_dilated(
    lhs: Any,
    rhs: Any,
    *,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`lax.conv_general_dilated` where either operand may be sparse. The result has room for each pair of entries."""
    geometry = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    options = feature_group_count, batch_group_count, precision, preferred_element_type
    return sparsify(lambda x, kernel: lax.conv_general_dilated(x, kernel, *geometry, *options))(lhs, rhs)
