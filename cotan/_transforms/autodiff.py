"""`jvp`, `linearize`, `vjp`, `linear_transpose` and `grad`, as users call them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cotan._core.array import is_array_like, scalar, to_array, typeof
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import Jaxpr
from cotan._core.lists import merge, select
from cotan._core.source import with_user_line
from cotan._core.tree import PyTreeDef, leaf_paths, register_pytree_node, tree_flatten, tree_leaves
from cotan._core.typing import PyTree
from cotan._transforms.boundary import api_boundary, check_callable, hide_own_frames, transformed
from cotan._transforms.jit_arguments import described_type
from cotan.interpreters import ad
from cotan.interpreters import partial_eval as pe
from cotan.interpreters._tracing import flatten_arrays
from cotan.lax._convert import convert
from cotan.lax._refs import is_ref

ArgNums = int | Sequence[int]


def _accept(tangent: Any, expected: ShapedArray) -> Any:
    """A tangent that a user gave and that has been checked, in the form that the interpreters want."""
    return ad.Zero(expected) if expected.kind == "0" else to_array(tangent)


def _deliver(tangent: Any, weak: bool) -> Any:
    """A tangent for the user. Rules pass one through as it is, so it may not yet promote as its value does."""
    result = ad.materialise(tangent)
    return result if type(tangent) is ad.Zero else convert(result, result.dtype, weak)


@api_boundary
def jvp(fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)` and its derivative along `tangents`, by forward mode. With `has_aux`, the auxiliary data too."""
    check_callable(fun)
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError(
            with_user_line(
                "primal and tangent arguments to jax.jvp must be tuples or lists; "
                f"found {type(primals).__name__} and {type(tangents).__name__}."
            )
        )
    inputs, in_tree = flatten_arrays(primals)
    given, tangent_tree = tree_flatten(tangents)
    if in_tree != tangent_tree:
        raise TypeError(
            with_user_line(
                "primal and tangent arguments to jax.jvp must have the same tree structure; "
                f"the primals have {in_tree} and the tangents {tangent_tree}."
            )
        )
    flat = ad.OnLeaves(fun, in_tree, has_aux)
    outputs, tangents_out = ad.jvp_flat(flat, inputs, [_jvp_tangent(x, t) for x, t in zip(inputs, given)])
    tangents_out = [_deliver(t, typeof(x).weak_type) for x, t in zip(outputs, tangents_out)]
    results = flat.out_tree.unflatten(outputs), flat.out_tree.unflatten(tangents_out)
    return (*results, flat.aux) if has_aux else results


def _jvp_tangent(primal: Any, tangent: Any) -> Any:
    expected, found = typeof(primal).to_tangent_aval(), typeof(tangent)
    if found.dtype != expected.dtype:
        raise TypeError(
            with_user_line(
                f"primal and tangent arguments to jax.jvp do not match; a primal of dtype {typeof(primal).dtype} needs "
                f"a tangent of type {expected.str_short()}, but got {found.str_short()}."
            )
        )
    if found.shape != expected.shape:
        raise ValueError(
            with_user_line(
                f"jvp called with different primal and tangent shapes; got {expected.shape} and {found.shape}."
            )
        )
    return _accept(tangent, expected)


class _Linearisation(NamedTuple):
    """The static half of a derivative. The jaxpr maps every input tangent to the output tangents that are nonzero."""

    jaxpr: Jaxpr
    in_tree: PyTreeDef
    out_tree: PyTreeDef
    out_avals: tuple[ShapedArray, ...]
    nonzeros: tuple[bool, ...]


class _Derivative:
    """A linear function. It is a pytree of its residuals, so it can pass in and out of `jit`."""

    def __init__(self, structure: _Linearisation, residuals: Sequence[Any]) -> None:
        self.structure, self.residuals = structure, residuals

    def __init_subclass__(cls) -> None:
        register_pytree_node(cls, lambda self: (self.residuals, self.structure), cls)

    def __call__(self, *args: Any) -> Any:
        try:
            return self._apply(*args)
        except Exception as error:
            hide_own_frames(error)
            raise

    def _apply(self, *args: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(residuals={[typeof(x) for x in self.residuals]})"


def _matching_leaves(
    values: PyTree, treedef: PyTreeDef, avals: Sequence[ShapedArray], what: str, errors: tuple[type, type]
) -> list[Any]:
    """The leaves of tangents or cotangents. `errors` are the classes for a wrong structure and a wrong type."""
    leaves, found_tree = tree_flatten(values)
    if found_tree != treedef:
        raise errors[0](with_user_line(f"unexpected tree structure of the {what}: got {found_tree}, need {treedef}."))
    for position, (leaf, aval) in enumerate(zip(leaves, avals)):
        found = typeof(leaf)
        if found.shape != aval.shape or (found.dtype != aval.dtype and aval.kind != "0"):
            raise errors[1](
                with_user_line(
                    f"unexpected type of the {what}{leaf_paths(treedef)[position]}: got {found.str_short()}, but it "
                    f"must be {aval.str_short()}, to match the value that it belongs to."
                )
            )
    return [_accept(leaf, aval) for leaf, aval in zip(leaves, avals)]


class Pushforward(_Derivative):
    """What `linearize` returns: the map from input tangents to output tangents."""

    def _apply(self, *tangents: Any) -> Any:
        jaxpr, in_tree, out_tree, out_avals, nonzeros = self.structure
        avals = [var.aval for var in jaxpr.invars]
        leaves = _matching_leaves(tangents, in_tree, avals, "tangents", (TypeError, ValueError))
        zeros = [ad.Zero(aval) for aval, flag in zip(out_avals, nonzeros) if not flag]
        results = merge(nonzeros, zeros, ad.apply_linear(jaxpr, self.residuals, leaves))
        return out_tree.unflatten(
            ad.materialise(t) if aval.weak_type else _deliver(t, False) for t, aval in zip(results, out_avals)
        )


class Pullback(_Derivative):
    """What `vjp` returns: the map from an output cotangent to a tuple of input cotangents."""

    _errors: tuple[type, type] = (ValueError, ValueError)

    def _apply(self, *cotangents: Any) -> Any:
        if len(cotangents) != 1:
            raise TypeError(
                with_user_line(
                    f"The function returned by `jax.vjp` takes one argument, shaped like the primal output, but got "
                    f"{len(cotangents)}. If that output is a tuple, pass a tuple: `f_vjp((a, b))`."
                )
            )
        _, _, out_tree, out_avals, _ = self.structure
        return self.pull(_matching_leaves(cotangents[0], out_tree, out_avals, "cotangent", self._errors))

    def pull(self, cotangents: Sequence[Any]) -> Any:
        """Apply the map to flat cotangents, without checking them."""
        jaxpr, in_tree, _, out_avals, nonzeros = self.structure
        inputs = [ad.UndefinedPrimal(var.aval) for var in jaxpr.invars]
        results = map(ad.materialise, ad.backward_pass(jaxpr, self.residuals, inputs, select(nonzeros, cotangents)))
        # A weak input's cotangent is weak, whatever calls it came through, unless a weak output's was not.
        weak = all(x.aval.weak_type or not aval.weak_type for x, aval in zip(cotangents, out_avals))
        return in_tree.unflatten(
            convert(x, var.aval.dtype, weak) if var.aval.weak_type else x for x, var in zip(results, jaxpr.invars)
        )

    def with_refs(self, *targets: Any) -> Callable[[Any], Any]:
        """This function, told for each input to add its cotangent to a Ref, or `ad.GradValue()` or `ad.DontWant()`."""
        from cotan.ad import delivering  # few programs need it

        return delivering(self, self.structure.in_tree, [var.aval for var in self.structure.jaxpr.invars], targets)


class Transpose(Pullback):
    """What `linear_transpose` returns."""

    _errors = (TypeError, TypeError)


def _linearize(
    kind: type[_Derivative], fun: Callable[..., Any], inputs: Sequence[Any], in_tree: PyTreeDef, has_aux: bool
) -> tuple[Any, ...]:
    if kind is Pullback and any(map(is_ref, inputs)):
        raise ValueError(
            with_user_line(
                "Reverse mode cannot differentiate with respect to a Ref. Pass `ref[...]`; "
                "to add the gradient to a Ref, use the `with_refs` method of the function that vjp returns."
            )
        )
    flat = ad.OnLeaves(fun, in_tree, has_aux)
    outputs, nonzeros, jaxpr, residuals = ad.linearize_flat(flat, inputs)
    out_avals = tuple([typeof(x).to_tangent_aval() for x in outputs])
    derivative = kind(_Linearisation(jaxpr, in_tree, flat.out_tree, out_avals, tuple(nonzeros)), residuals)
    result = flat.out_tree.unflatten(outputs)
    return (result, derivative, flat.aux) if has_aux else (result, derivative)


@api_boundary
def linearize(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)` and its derivative there, as a function of tangents that does not run `fun` again."""
    check_callable(fun)
    return _linearize(Pushforward, fun, *flatten_arrays(primals), has_aux)


def _no_reduce_axes(reduce_axes: Any, name: str) -> None:
    if reduce_axes:
        raise NotImplementedError(f"The reduce_axes argument of {name} is not supported. Apply lax.psum to the result.")


@api_boundary
def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False, reduce_axes: Any = ()) -> tuple[Any, ...]:
    """`fun(*primals)` and a function that pulls a cotangent of it back to a tuple of cotangents of `primals`."""
    _no_reduce_axes(reduce_axes, "vjp")
    check_callable(fun)
    return _linearize(Pullback, fun, *flatten_arrays(primals), has_aux)


@api_boundary
def linear_transpose(fun: Callable[..., Any], *primals: Any, reduce_axes: Any = ()) -> Callable[..., Any]:
    """The transpose of a function that is linear. Only the shapes and dtypes of `primals` are used."""
    _no_reduce_axes(reduce_axes, "linear_transpose")
    check_callable(fun)
    leaves, in_tree = tree_flatten(primals)
    avals = [described_type(x) for x in leaves]
    flat = ad.OnLeaves(fun, in_tree, False)
    jaxpr, _, residuals = pe.trace_to_jaxpr_nounits(flat, [pe.PartialVal.unknown(aval) for aval in avals], True)
    out_avals = tuple(atom.aval for atom in jaxpr.outvars)
    kinds = {aval.kind for aval in (*avals, *out_avals)}
    if not (kinds <= set("fc") or kinds <= set("iu")):
        raise TypeError(
            with_user_line(
                "linear_transpose only supports [float or complex] -> [float or complex], and integer -> integer "
                f"functions, but got {[aval.dtype.name for aval in avals]} -> {[a.dtype.name for a in out_avals]}."
            )
        )
    return Transpose(_Linearisation(jaxpr, in_tree, flat.out_tree, out_avals, (True,) * len(out_avals)), residuals)


def as_argnums(argnums: ArgNums) -> int | tuple[int, ...]:
    """An integer, or a tuple of them."""
    try:
        return operator.index(argnums)  # type: ignore[arg-type]
    except TypeError:
        return tuple(map(operator.index, argnums))  # type: ignore[arg-type]


def function_of(
    fun: Callable[..., Any], argnums: int | tuple[int, ...], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`fun` as a function of the chosen arguments alone, and those arguments."""
    positions = (argnums,) if isinstance(argnums, int) else argnums
    for position in positions:
        if not -len(args) <= position < len(args):
            raise (TypeError if position >= 0 else ValueError)(
                with_user_line(
                    f"differentiating with respect to argnums={argnums} requires at least "
                    f"{max(position + 1, -position)} positional arguments to be passed by the caller, "
                    f"but got only {len(args)} positional arguments."
                )
            )
    if len(positions) > 1 and len({position % len(args) for position in positions}) < len(positions):
        raise ValueError(with_user_line(f"argnums={argnums} names one argument twice. Give each position once."))

    def partial(*chosen: Any) -> Any:
        full = list(args)
        for position, x in zip(positions, chosen):
            full[position] = x
        return fun(*full, **kwargs)

    return partial, tuple([args[position] for position in positions])


def check_dtypes(name: str, side: str, values: PyTree, holomorphic: bool, allowed: str, way_out: str) -> None:
    """Refuse inputs or outputs whose kind of dtype is not in `allowed`, or not complex if `holomorphic`."""
    for x in tree_leaves(values):
        aval = typeof(x)
        if holomorphic and aval.kind != "c":
            problem = f"with holomorphic=True requires {side} with complex dtype, but got {aval.dtype.name}."
        elif not holomorphic and aval.kind not in allowed and not ("f" in allowed and _has_own_tangents(aval)):
            wanted = "real- or complex-valued" if "c" in allowed else "real-valued"
            problem = f"requires {wanted} {side}, but got {aval.dtype.name}. {way_out}"
        else:
            continue
        raise TypeError(with_user_line(f"{name} {problem}"))


def _has_own_tangents(aval: ShapedArray) -> bool:
    return aval.kind == "x" and aval.to_tangent_aval().kind != "0"


def check_reverse_inputs(name: str, inputs: PyTree, holomorphic: bool, allow_int: bool) -> None:
    way_out = "Convert the input to a float, or set allow_int=True to get gradients of dtype float0."
    check_dtypes(name, "inputs", inputs, holomorphic, "fcbiux" if allow_int else "fc", way_out)


def check_reverse_outputs(name: str, outputs: PyTree, holomorphic: bool) -> None:
    way_out = "For a holomorphic function pass holomorphic=True; for any other, use jax.vjp."
    check_dtypes(name, "outputs", outputs, holomorphic, "f", way_out)


def _value_and_grad(
    fun: Callable[..., Any], argnums: ArgNums, has_aux: bool, holomorphic: bool, allow_int: bool, reduce_axes: Any
) -> Callable[..., tuple[Any, Any]]:
    _no_reduce_axes(reduce_axes, "grad")
    check_callable(fun)
    positions = as_argnums(argnums)

    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        partial, chosen = function_of(fun, positions, args, kwargs)
        inputs, in_tree = flatten_arrays(chosen)
        if holomorphic or any(x.aval.kind != "f" for x in inputs):
            check_reverse_inputs("grad", inputs, holomorphic, allow_int)
        value, pullback, *aux = _linearize(Pullback, partial, inputs, in_tree, has_aux)
        if not is_array_like(value) or typeof(value).shape:
            found = f"had shape: {value.shape}" if is_array_like(value) else f"was {value!r:.200}"
            raise TypeError(
                with_user_line(
                    f"Gradient only defined for scalar-output functions. Output {found}. "
                    "Sum it, return extra values with has_aux=True, or use jax.jacrev."
                )
            )
        check_reverse_outputs("grad", value, holomorphic)
        gradients = pullback.pull([scalar(1, typeof(value))])
        return (value, aux[0]) if has_aux else value, gradients[0] if isinstance(positions, int) else gradients

    return value_and_gradient


def value_and_grad(
    fun: Callable[..., Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Any = (),
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `(fun(*args), gradient)`, or `((value, aux), gradient)` with `has_aux`. See `grad`."""
    both = _value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes)
    return transformed(fun, both, "The value and gradient")


def grad(
    fun: Callable[..., Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Any = (),
) -> Callable[..., Any]:
    """The gradient of a function with a scalar result, with respect to the positional arguments in `argnums`.

    With `has_aux`, `fun` returns `(scalar, aux)` and the result is `(gradient, aux)`. `holomorphic` promises that a
    complex function has a complex derivative. `allow_int` accepts integer inputs, whose gradients have dtype float0.
    """
    both = _value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return transformed(fun, gradient, "The gradient")
