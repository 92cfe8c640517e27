"""`custom_jvp` and `custom_vjp`: users' rules on pytrees, checked and turned into the flat rules of `_custom_call`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from cotan._core import errors
from cotan._core.array import to_array, typeof
from cotan._core.avals import same_type
from cotan._core.dtypes import PYTHON_SCALARS
from cotan._core.lists import merge, partition
from cotan._core.source import with_user_line
from cotan._core.staging import function_name
from cotan._core.trace import Tracer, eval_trace, state
from cotan._core.tree import PyTreeDef, broadcast_prefix, leaf_paths, tree_flatten, tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan.interpreters import ad
from cotan.lax._arithmetic import stop_gradient
from cotan.lax._convert import convert_element_type
from cotan.lax._custom_call import FlatFunction, ForwardRule, ReverseRule, custom_jvp_call_p, custom_vjp_call_p
from cotan.lax._remat_opt import forward_or_primal

R = TypeVar("R")


class SymbolicZero:
    """What a rule defined with `symbolic_zeros=True` gets, and may return, for a tangent that is known to be zero."""

    __slots__ = ("aval",)

    def __init__(self, aval: Any) -> None:
        self.aval = aval

    shape = property(lambda self: self.aval.shape)
    dtype = property(lambda self: self.aval.dtype)
    ndim = property(lambda self: self.aval.ndim)
    size = property(lambda self: self.aval.size)
    weak_type = property(lambda self: self.aval.weak_type)

    @staticmethod
    def from_primal_value(val: Any) -> "SymbolicZero":
        return SymbolicZero(typeof(val).to_tangent_aval())

    def __repr__(self) -> str:
        return f"SymbolicZero({self.aval!r})"


class CustomVJPPrimal:
    """An input of a forward rule defined with `symbolic_zeros=True`, and whether it is being differentiated."""

    def __init__(self, value: Any, perturbed: bool) -> None:
        self.value, self.perturbed = value, perturbed

    def __repr__(self) -> str:
        return f"CustomVJPPrimal(value={self.value!r}, perturbed={self.perturbed})"


def _for_user(tangents: Sequence[Any], symbolic_zeros: bool) -> list[Any]:
    if symbolic_zeros:
        return [SymbolicZero(t.aval) if type(t) is ad.Zero else t for t in tangents]
    return [ad.materialise(t) for t in tangents]


def _is_zero(x: Any) -> bool:
    return type(x) is SymbolicZero or type(x) is ad.Zero


def _pair(result: Any, rule: str, parts: str) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            with_user_line(
                f"{rule} must produce a pair (list or tuple of length two) of {parts}, but got {result!r:.200}."
            )
        )
    return result


class _Call:
    """One call: its arguments taken apart, and the structure of its result once the function or a rule has run."""

    def __init__(self, owner: "_CustomFunction", args: Sequence[Any]) -> None:
        self.function, self.name = owner.fun, function_name(owner.fun)
        self.static_positions: Sequence[int] = ()
        self.static: list[Any] = []
        if owner.nondiff_argnums:
            if not all(-len(args) <= i < len(args) for i in owner.nondiff_argnums):
                raise TypeError(
                    with_user_line(
                        f"{self.name} has nondiff_argnums={owner.nondiff_argnums} but got {len(args)} arguments."
                    )
                )
            self.static_positions = sorted({i % len(args) for i in owner.nondiff_argnums})
            self.static = [args[i] for i in self.static_positions]
            args = tuple(x for i, x in enumerate(args) if i not in self.static_positions)
        self.differentiable = args
        self.out_tree: Any = None
        self.out_avals: list[Any] = []

    def flatten(self) -> list[Any]:
        """The flat arguments. Traced non-differentiable ones come last, so that no rule has to close over them."""
        leaves, self.in_tree = tree_flatten(self.differentiable)
        self.traced = [i for i, x in enumerate(self.static) if any(isinstance(leaf, Tracer) for leaf in tree_leaves(x))]
        if self.traced:
            extra, self.traced_tree = tree_flatten([self.static[i] for i in self.traced])
            self.traced_leaves = [None if isinstance(x, Tracer) else x for x in extra]
            leaves += [stop_gradient(x) for x in extra if isinstance(x, Tracer)]
            self.static = [None if i in self.traced else x for i, x in enumerate(self.static)]
        self.differentiable = ()
        return [to_array(x) for x in leaves]

    def unflatten(self, leaves: Sequence[Any]) -> tuple[list[Any], Any]:
        """The non-differentiable arguments and the others."""
        count, static = self.in_tree.num_leaves, list(self.static)
        if self.traced:
            given = iter(leaves[count:])
            rebuilt = self.traced_tree.unflatten(next(given) if x is None else x for x in self.traced_leaves)
            for position, x in zip(self.traced, rebuilt):
                static[position] = x
        return static, self.in_tree.unflatten(leaves[:count])

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        static, others = self.unflatten(leaves)
        args = list(others)
        for position, x in zip(self.static_positions, static):
            args.insert(position, x)
        return args

    def primal(self, *leaves: Any) -> list[Any]:
        return self.outputs(self.function(*self.arguments(leaves)), self.name)

    def outputs(self, result: PyTree, producer: str) -> list[Any]:
        """The leaves of a result, which must be like any that this call has had before."""
        leaves, tree = tree_flatten(result)
        avals = [typeof(x) for x in leaves]
        if self.out_tree is None:
            self.out_tree, self.out_avals = tree, avals
        elif tree != self.out_tree or not all(map(same_type, avals, self.out_avals)):
            raise TypeError(
                with_user_line(
                    f"{producer} must produce a primal output with the structure, shapes and dtypes of {self.name}'s, "
                    f"but it gives {_describe(tree, avals)} where the function gives "
                    f"{_describe(self.out_tree, self.out_avals)}."
                )
            )
        return leaves


def _describe(tree: PyTreeDef, avals: Sequence[Any]) -> str:
    return f"{tree} of types {', '.join(aval.str_short() for aval in avals)}"


class _CustomFunction(Generic[R]):
    def __init__(
        self, fun: Callable[..., R], nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        functools.update_wrapper(self, fun)  # type: ignore[arg-type]
        self.fun = fun
        positions = set(nondiff_argnums)
        if nondiff_argnames:
            names = list(inspect.signature(fun).parameters)
            if unknown := [name for name in nondiff_argnames if name not in names]:
                raise ValueError(f"nondiff_argnames {unknown} are not among the parameters of {function_name(fun)}.")
            positions.update(map(names.index, nondiff_argnames))
        self.nondiff_argnums = tuple(sorted(positions))
        self.symbolic_zeros = False
        plain = inspect.isfunction(fun) and not hasattr(fun, "__wrapped__")
        self._may_have_defaults = not plain or bool(fun.__defaults__)

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.fun)
        except ValueError:  # some built-in functions have none
            return None

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments by position, defaults included, which is how rules get them."""
        if not kwargs and not self._may_have_defaults:
            return args
        signature = None if isinstance(self.fun, functools.partial) else self._signature
        if signature is not None and (kwargs or len(args) < len(signature.parameters)):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, {name: x for name, x in bound.kwargs.items() if name in kwargs}
        if kwargs:
            raise TypeError(
                with_user_line(
                    f"The keyword arguments {list(kwargs)} of the {type(self).__name__} function "
                    f"{function_name(self.fun)} could not be resolved to positions. Make them positional parameters."
                )
            )
        return args


class custom_jvp(_CustomFunction[R]):
    """A function with a forward-mode derivative of your own, given with `defjvp`. Reverse mode follows from it.

    The arguments in `nondiff_argnums` or `nondiff_argnames` may be any objects; the rule gets them first.
    """

    __module__ = "cotan"
    jvp: Callable[..., Any] | None

    def __init__(
        self, fun: Callable[..., R], nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        super().__init__(fun, nondiff_argnums, nondiff_argnames)
        self.jvp = None

    def defjvp(self, jvp: Callable[..., Any], symbolic_zeros: bool = False) -> Callable[..., Any]:
        """Set the rule: `jvp(primals, tangents)` returns the output and its tangent, which is linear in `tangents`."""
        self.jvp, self.symbolic_zeros = jvp, symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """Set a rule `(tangent, output, *primals)` for each argument, or None where the derivative is zero."""
        if self.nondiff_argnums:
            raise TypeError("Can't use ``defjvps`` with ``nondiff_argnums``. Use defjvp instead.")

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            output = self(*primals)
            total = tree_map(ad.Zero.from_primal_value, output)
            for rule, tangent in zip(jvps, tangents):
                if rule is not None and not all(map(_is_zero, tree_leaves(tangent))):
                    dense = tree_map(lambda t: ad.materialise(ad.Zero(t.aval)) if _is_zero(t) else t, tangent)
                    total = tree_map(ad.add_tangents, total, rule(dense, output, *primals), is_leaf=_is_zero)
            return output, total

        self.defjvp(jvp, symbolic_zeros=True)

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if self.jvp is None:
            raise AttributeError(f"No JVP defined for custom_jvp function {function_name(self.fun)} using defjvp.")
        args = self._positional(args, kwargs)
        if state.trace is eval_trace:
            return self.fun(*args)
        call = _Call(self, args)
        rule = ForwardRule(functools.partial(_flat_jvp, call, self.jvp, self.symbolic_zeros), function_name(self.jvp))
        outputs = custom_jvp_call_p.bind(*call.flatten(), subfuns=(FlatFunction(call.primal), rule))
        return call.out_tree.unflatten(outputs)


def _flat_jvp(
    call: _Call, jvp: Callable[..., Any], symbolic_zeros: bool, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    rule = f"Custom JVP rule {function_name(jvp)} for function {call.name}"
    static, others = call.unflatten(primals)
    given = call.in_tree.unflatten(_for_user(tangents[: call.in_tree.num_leaves], symbolic_zeros))
    result, derivative = _pair(jvp(*static, others, given), rule, "primal and tangent outputs")
    outputs = call.outputs(result, rule)
    leaves, tree = tree_flatten(derivative, _is_zero)
    found = [t.aval if _is_zero(t) else typeof(t) for t in leaves]
    wanted = [aval.to_tangent_aval() for aval in call.out_avals]
    if tree != call.out_tree or not all(map(same_type, found, wanted)):
        raise TypeError(
            with_user_line(
                f"{rule} must produce primal and tangent outputs with equal structures and corresponding shapes and "
                f"dtypes. The tangent is {_describe(tree, found)}, but should be {_describe(call.out_tree, wanted)}."
            )
        )
    return outputs, [ad.Zero(aval) if _is_zero(t) or aval.kind == "0" else t for t, aval in zip(leaves, wanted)]


class custom_vjp(_CustomFunction[R]):
    """A function with a reverse-mode derivative of your own, given with `defvjp`. It has no forward mode.

    The arguments in `nondiff_argnums` or `nondiff_argnames` may be any objects but tracers; `bwd` gets them first.
    """

    __module__ = "cotan"
    fwd: Any
    bwd: Any

    def __init__(
        self, fun: Callable[..., R], nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        super().__init__(fun, nondiff_argnums, nondiff_argnames)
        self.fwd = self.bwd = None
        self.optimize_remat = False

    def defvjp(
        self,
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """Set the rules: `fwd(*args)` gives (output, residuals); `bwd(residuals, cotangent)` one cotangent per input.

        With `optimize_remat`, the function runs in place of `fwd` wherever the residuals turn out to be unused.
        """
        if symbolic_zeros and optimize_remat:
            raise NotImplementedError("optimize_remat cannot be combined with symbolic_zeros.")
        self.fwd, self.bwd, self.symbolic_zeros, self.optimize_remat = fwd, bwd, symbolic_zeros, optimize_remat

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if self.fwd is None or self.bwd is None:
            raise AttributeError(f"No VJP defined for custom_vjp function {function_name(self.fun)} using defvjp.")
        args = self._positional(args, kwargs)
        if state.trace is eval_trace:
            return self.fun(*args)
        call = _Call(self, args)
        if any(isinstance(x, Tracer) for x in tree_leaves(call.static)):
            raise errors.UnexpectedTracerError(
                with_user_line(
                    f"Found a tracer among the nondiff_argnums of the custom_vjp function {call.name}. "
                    "Make it an ordinary argument, save it as a residual, and return None as its cotangent."
                )
            )
        forward = functools.partial(_flat_forward, call, self.fwd, self.bwd, self.symbolic_zeros, self.optimize_remat)
        rule = ReverseRule(forward, function_name(self.bwd))
        outputs = custom_vjp_call_p.bind(*call.flatten(), subfuns=(FlatFunction(call.primal), rule))
        return call.out_tree.unflatten(outputs)


def _flat_forward(
    call: _Call,
    fwd: Callable[..., Any],
    bwd: Callable[..., Any],
    symbolic_zeros: bool,
    optimize_remat: bool,
    primals: Sequence[Any],
    perturbed: Sequence[bool],
) -> tuple[list[Any], list[Any], Any]:
    rule = f"Custom VJP fwd rule {function_name(fwd)} for function {call.name}"
    in_avals = [typeof(x).to_tangent_aval() for x in primals]
    layouts = []

    def forward(*leaves: Any) -> list[Any]:
        inputs = list(map(CustomVJPPrimal, leaves, perturbed)) if symbolic_zeros else leaves
        result, saved = _pair(fwd(*call.arguments(inputs)), rule, "the primal output and the residuals")
        residuals, tree = tree_flatten(saved)
        # Python numbers reach `bwd` as they are, whatever is traced on the way, so that it can branch on them.
        is_number = [type(x) in PYTHON_SCALARS for x in residuals]
        arrays, numbers = partition(is_number, residuals)
        layouts.append((tree, is_number, numbers))
        return [*call.outputs(result, rule), *arrays]

    def backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        cotangent = call.out_tree.unflatten(_for_user(cotangents, symbolic_zeros))
        tree, is_number, numbers = layouts[0]
        result = bwd(*call.static, tree.unflatten(merge(is_number, residuals, numbers)), cotangent)
        return _input_cotangents(result, call, in_avals)

    results = forward_or_primal(forward, call.primal, primals) if optimize_remat else forward(*primals)
    count = call.out_tree.num_leaves
    return results[:count], results[count:], backward


def _input_cotangents(result: Any, call: _Call, avals: Sequence[Any]) -> list[Any]:
    """What a backward rule returned, with a checked cotangent or a `Zero` for each flat input."""
    result = tuple(result) if type(result) is list else result
    try:
        leaves = broadcast_prefix(result, call.in_tree, lambda x: x is None or _is_zero(x))
        arrays = [x for x in tree_leaves(result, _is_zero) if not _is_zero(x)]
        matches = type(result) is tuple and len(arrays) == sum(x is not None and not _is_zero(x) for x in leaves)
    except ValueError:
        matches = False
    if not matches:
        raise TypeError(
            with_user_line(
                f"Custom VJP bwd rule for {call.name} must produce a tuple with a cotangent for each differentiable "
                f"argument, with that argument's structure or None. It produced {tree_flatten(result)[1]}, "
                f"but the arguments are {call.in_tree}."
            )
        )
    cotangents: list[Any] = []
    for position, (x, aval) in enumerate(zip(leaves, avals)):
        if x is None or aval.kind == "0" or (not _is_zero(x) and typeof(x).kind == "0"):
            cotangents.append(ad.Zero(aval))
            continue
        found = x.aval if _is_zero(x) else typeof(x)
        if found.shape != aval.shape or (found.kind == "c") > (aval.kind == "c"):
            raise ValueError(
                with_user_line(
                    f"Custom VJP bwd rule for {call.name} must produce cotangents with the shapes and dtypes of the "
                    f"arguments, but at output{leaf_paths(call.in_tree)[position]} it produced {found.str_short()} "
                    f"for an argument of type {aval.str_short()}."
                )
            )
        if _is_zero(x):
            cotangents.append(ad.Zero(aval))
        else:
            cotangents.append(to_array(x) if found.dtype == aval.dtype else convert_element_type(x, aval.dtype))
    return cotangents
