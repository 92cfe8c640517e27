"""`linear_call`: a linear function with a transpose of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.array import typeof
from cotan._core.avals import same_type
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import split_list
from cotan._core.source import with_user_line
from cotan._core.staging import hoist_tracers, trace_to_jaxpr
from cotan._core.tree import tree_flatten
from cotan._core.typing import PyTree
from cotan.interpreters import ad, batching
from cotan.lax._builtin import Builtin
from cotan.lax._custom_call import Backward, Batch, Closure


class LinearCall(Builtin):
    """`callee` is linear in the inputs after the first `num_res`. `transpose` is traced only when it is needed."""

    multiple_results = True
    cache_types = False

    def apply(self, function: Backward, transpose: Backward, residuals: Sequence[Any], linear: Sequence[Any]) -> Any:
        args = [*residuals, *linear]
        traced = trace_to_jaxpr(lambda *inputs: function(*split_list(inputs, len(residuals))), list(map(typeof, args)))
        callee, captured = hoist_tracers(*traced)
        closure, count = Closure(captured), len(captured)

        def closed(values: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            return closure.call(values[:count], transpose, values[count:], cotangents)

        params = {"callee": callee, "transpose": closed if captured else transpose, "num_res": count + len(residuals)}
        return self.bind(*captured, *args, **params)

    def abstract(self, *avals: Any, callee: ClosedJaxpr, **params: Any) -> list[Any]:
        return callee.out_avals

    def effects(self, *avals: Any, callee: ClosedJaxpr, **params: Any) -> frozenset[Any]:
        return callee.effects

    def expand(self, *args: Any, callee: ClosedJaxpr, **params: Any) -> list[Any]:
        return callee(*args)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
        residuals, linear = split_list(primals, params["num_res"])
        of_residuals, of_linear = split_list(tangents, params["num_res"])
        outputs = self.bind(*primals, **params)
        terms = [[ad.Zero.from_primal_value(x) for x in outputs]]
        if any(type(t) is not ad.Zero for t in of_linear):
            terms.append(self.bind(*residuals, *map(ad.instantiate_zeros, of_linear), **params))
        if any(type(t) is not ad.Zero for t in of_residuals):
            terms.append(ad.jvp_flat(lambda *values: params["callee"](*values, *linear), residuals, of_residuals)[1])
        return outputs, [ad.sum_tangents(parts) for parts in zip(*terms)]

    def transpose(
        self, cotangents: Sequence[Any], *args: Any, callee: ClosedJaxpr, transpose: Backward, num_res: int
    ) -> list[Any]:
        dense = list(map(ad.instantiate_zeros, cotangents))
        return [None] * num_res + self.apply(transpose, lambda saved, xs: callee(*saved, *xs), args[:num_res], dense)

    def batch(
        self, args: Sequence[Any], dims: Sequence[Any], *, callee: ClosedJaxpr, transpose: Backward, num_res: int
    ) -> tuple[list[Any], Any]:
        axis_data = batching.AxisData(None, batching.batch_size(args, dims))
        batch = Batch(axis_data, dims[num_res:], None)
        batched, batch.out_dims = batching.batch_jaxpr_to(callee, axis_data, dims, [0] * len(callee.outvars))
        outputs = self.bind(*args, callee=batched, transpose=batch.backward(transpose, dims[:num_res]), num_res=num_res)
        return outputs, batch.out_dims


linear_call_p = LinearCall("linear_call")


def linear_call(
    fun: Callable[..., Any], fun_transpose: Callable[..., Any], residual_args: PyTree, linear_args: PyTree
) -> Any:
    """`fun(residual_args, linear_args)`, which is linear in the second and has `fun_transpose` as its transpose."""
    (residuals, residual_tree), (linear, in_tree) = tree_flatten(residual_args), tree_flatten(linear_args)
    in_avals, out_trees = [typeof(x) for x in linear], []

    def forward(saved: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        outputs, out_tree = tree_flatten(fun(residual_tree.unflatten(saved), in_tree.unflatten(inputs)))
        out_trees.append(out_tree)
        return outputs

    def backward(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        results, tree = tree_flatten(fun_transpose(residual_tree.unflatten(saved), out_trees[0].unflatten(cotangents)))
        avals = [typeof(x) for x in results]
        if tree != in_tree or not all(map(same_type, avals, in_avals)):
            raise TypeError(
                with_user_line(
                    f"The transpose in linear_call must return values like the linear arguments, {in_tree} of types "
                    f"{in_avals}, but it returned {tree} of types {avals}."
                )
            )
        return results

    outputs = linear_call_p.apply(forward, backward, residuals, linear)
    return out_trees[0].unflatten(outputs)
