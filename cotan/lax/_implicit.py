"""Solutions of equations, differentiated through the equation and not through the solver."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import split_list
from cotan._core.source import with_user_line
from cotan._core.trace import eval_trace, state
from cotan._core.typing import PyTree
from cotan.interpreters import ad, batching
from cotan.interpreters._tracing import flatten_arrays
from cotan.lax import _bodies as bodies
from cotan.lax._arithmetic import neg
from cotan.lax._builtin import Builtin

__all__ = ["custom_linear_solve", "custom_root", "linear_solve_p"]

Jaxprs = tuple[Any, ...]  # the equation, the solver, and the solver that derivatives use (or None)


class Implicit(Builtin):
    """The inputs are the constants of each of three jaxprs, then some arrays. The second jaxpr gives the outputs."""

    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, const_lengths: tuple[int, ...], jaxprs: Jaxprs) -> list[Any]:
        _, consts, _, operands = split_list(avals, *const_lengths)
        bodies.check_types(self.name, consts + operands, jaxprs[1].in_avals)
        return jaxprs[1].out_avals

    def effects(self, *avals: Any, const_lengths: tuple[int, ...], jaxprs: Jaxprs) -> frozenset[Any]:
        return jaxprs[1].effects

    def expand(self, *args: Any, const_lengths: tuple[int, ...], jaxprs: Jaxprs) -> list[Any]:
        _, consts, _, operands = split_list(args, *const_lengths)
        return jaxprs[1](*consts, *operands)

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        def batched(jaxpr: ClosedJaxpr, const_dims: list[Any]) -> ClosedJaxpr:
            axes = const_dims + [0] * (len(jaxpr.invars) - len(const_dims))
            return batching.batch_jaxpr_to(jaxpr, axis_data, axes, [0] * len(jaxpr.outvars))[0]

        groups = zip(params["jaxprs"], split_list(dims, *params["const_lengths"]))
        jaxprs, count = tuple(jaxpr and batched(jaxpr, group) for jaxpr, group in groups), sum(params["const_lengths"])
        operands = [batching.bdim_at_front(x, dim, axis_data.size) for x, dim in zip(args[count:], dims[count:])]
        outputs = self.bind(*args[:count], *operands, **params | {"jaxprs": jaxprs})
        return outputs, [0] * len(outputs)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        outputs = self.bind(*primals, **params)
        count, size = params["const_lengths"][0], len(primals) - sum(params["const_lengths"])
        solution, zeros = outputs[:size], [ad.Zero.from_primal_value(x) for x in outputs]
        # How far the equation is from holding when its constants move and the solution does not.
        drift = zeros[:size]
        if any(type(t) is not ad.Zero for t in tangents[:count]):
            drift = ad.jvp_flat(params["jaxprs"][0], [*primals[:count], *solution], [*tangents[:count], *drift])[1]
        rhs = self.right_side([t if type(t) is ad.Zero else neg(t) for t in drift], tangents[len(primals) - size :])
        if all(type(t) is ad.Zero for t in rhs):
            return outputs, zeros
        moved = self.solve_tangent(primals, solution, [ad.instantiate_zeros(t) for t in rhs], **params)
        return outputs, moved[:size] + zeros[size:]

    def right_side(self, correction: list[Any], operand_tangents: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def solve_tangent(self, primals: Sequence[Any], solution: list[Any], rhs: list[Any], **params: Any) -> list[Any]:
        raise NotImplementedError


class Root(Implicit):
    def right_side(self, correction: list[Any], operand_tangents: Sequence[Any]) -> list[Any]:
        return correction  # the root does not depend on the guess

    def solve_tangent(self, primals: Sequence[Any], solution: list[Any], rhs: list[Any], **params: Any) -> list[Any]:
        return params["jaxprs"][2](*split_list(primals, *params["const_lengths"])[2], *solution, *rhs)


class LinearSolve(Implicit):
    def right_side(self, correction: list[Any], operand_tangents: Sequence[Any]) -> list[Any]:
        return list(map(ad.add_tangents, operand_tangents, correction))

    def solve_tangent(self, primals: Sequence[Any], solution: list[Any], rhs: list[Any], **params: Any) -> list[Any]:
        return self.bind(*primals[: len(primals) - len(rhs)], *rhs, **params)

    def transpose(self, cotangents: Sequence[Any], *args: Any, const_lengths: tuple[int, ...], jaxprs: Jaxprs) -> Any:
        matvec, solve, transpose_solve = jaxprs
        matvec_consts, solve_consts, transpose_consts, b = split_list(args, *const_lengths)
        if transpose_solve is None:
            raise TypeError(
                with_user_line(
                    "transpose_solve required for backwards mode automatic differentiation of custom_linear_solve. "
                    "Pass it, or symmetric=True."
                )
            )
        consts = matvec_consts + transpose_consts + solve_consts
        if any(map(ad.is_undefined_primal, consts)):
            raise NotImplementedError(with_user_line("custom_linear_solve is linear only in its right-hand side."))
        results = self.bind(
            *consts,
            *map(ad.instantiate_zeros, cotangents[: len(b)]),
            const_lengths=(len(matvec_consts), len(transpose_consts), len(solve_consts)),
            jaxprs=(_transposed(matvec), transpose_solve, solve),
        )
        return [None] * len(consts) + results[: len(b)]


root_p = Root("custom_root")
linear_solve_p = LinearSolve("custom_linear_solve")


def _transposed(matvec: ClosedJaxpr) -> ClosedJaxpr:
    size = len(matvec.outvars)
    return ad.transpose_jaxpr(matvec, [False] * (len(matvec.invars) - size) + [True] * size, [True] * size, True)[0]


def _like(name: str, function: Callable[..., Any], operand: str, template: PyTree, has_aux: bool = False) -> Any:
    """`function`, checked to return arrays like `template`, first in a pair if it `has_aux`."""
    leaves, tree = flatten_arrays(template)
    avals = [x.aval for x in leaves]

    def checked(*args: Any) -> Any:
        result = function(*args)
        if has_aux and (not isinstance(result, (tuple, list)) or len(result) != 2):
            raise ValueError(
                with_user_line(f"With has_aux=True, {name}() must return a pair, but got {result!r:.200}.")
            )
        found, found_tree = flatten_arrays(result[0] if has_aux else result)
        if found_tree != tree:
            raise TypeError(
                with_user_line(f"{name}() output pytree structure must match {operand}, got {found_tree} and {tree}.")
            )
        if any(x.shape != aval.shape for x, aval in zip(found, avals)):
            types = [x.aval for x in found]
            raise ValueError(with_user_line(f"{name}() output shapes must match {operand}, got {types} and {avals}."))
        return (tree.unflatten(found), result[1]) if has_aux else tree.unflatten(found)

    return checked


def _trace(caller: str, function: Callable[..., Any], *args: PyTree) -> bodies.Body:
    leaves, in_tree = flatten_arrays(args)
    return bodies.trace_body(caller, function, in_tree, [x.aval for x in leaves])


def _bind(primitive: Implicit, traced: Sequence[Any], operands: Sequence[Any]) -> Any:
    consts: list[list[Any]] = [[] if body is None else body.consts for body in traced]
    jaxprs = tuple(body and body.jaxpr for body in traced)
    args = [x for group in (*consts, operands) for x in group]
    return traced[1].out_tree.unflatten(primitive.bind(*args, const_lengths=tuple(map(len, consts)), jaxprs=jaxprs))


def custom_linear_solve(
    matvec: Callable[[Any], Any],
    b: PyTree,
    solve: Callable[[Callable[[Any], Any], Any], Any],
    transpose_solve: Callable[[Callable[[Any], Any], Any], Any] | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, differentiated as the `x` for which the linear function `matvec` gives `b`.

    Derivatives come from `b` and from what `matvec` closes over, never from `solve`. Reverse mode calls
    `transpose_solve(vecmat, y)` with the transpose of `matvec`; if that is `symmetric`, `solve` will do. With
    `has_aux`, both solvers return a pair of the solution and anything else.
    """
    operands, tree = flatten_arrays(b)
    b = tree.unflatten(operands)
    solver = functools.partial(_like("solve", solve, "b", b, has_aux), matvec)
    if state.trace is eval_trace:
        return solver(b)
    caller = "custom_linear_solve"
    equation = _trace(caller, _like("matvec", matvec, "b", b), b)
    traced: list[Any] = [equation, _trace(caller, solver, b), None]

    def vecmat(y: PyTree) -> PyTree:
        return tree.unflatten(_transposed(equation.jaxpr)(*equation.consts, *tree.flatten_up_to(y)))

    if transpose_solve is not None:
        checked = _like("transpose_solve", transpose_solve, "b", b, has_aux)
        traced[2] = _trace(caller, functools.partial(checked, matvec if symmetric else vecmat), b)
    elif symmetric:
        traced[2] = traced[1]
    return _bind(linear_solve_p, traced, operands)


def custom_root(
    f: Callable[[Any], Any],
    initial_guess: PyTree,
    solve: Callable[[Callable[[Any], Any], Any], Any],
    tangent_solve: Callable[[Callable[[Any], Any], Any], Any],
    has_aux: bool = False,
) -> Any:
    """`solve(f, initial_guess)`, differentiated as a zero of `f` with respect to what `f` closes over.

    `tangent_solve(g, y)` gives the `x` with `g(x) == y`, where `g` is the derivative of `f` at the zero; for scalars
    that is `y / g(1.0)`. With `has_aux`, `solve` returns a pair of the zero and anything else.
    """
    operands, tree = flatten_arrays(initial_guess)
    guess, caller = tree.unflatten(operands), "custom_root"
    equation = _trace(caller, _like("f", f, "initial_guess", guess), guess)
    solver = _trace(caller, functools.partial(_like("solve", solve, "initial_guess", guess, has_aux), f), guess)

    def solve_linearised(root: PyTree, y: PyTree) -> PyTree:
        at_root = functools.partial(equation.jaxpr, *equation.consts)
        values, nonzeros, linear, residuals = ad.linearize_flat(at_root, tree.flatten_up_to(root))

        def derivative(x: PyTree) -> PyTree:
            slopes = ad.with_zeros(values, nonzeros, ad.apply_linear(linear, residuals, flatten_arrays(x)[0]))
            return tree.unflatten(map(ad.instantiate_zeros, slopes))

        return _like("tangent_solve", tangent_solve, "initial_guess", guess)(derivative, y)

    return _bind(root_p, [equation, solver, _trace(caller, solve_linearised, guess, guess)], operands)
