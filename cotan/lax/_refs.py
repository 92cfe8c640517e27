"""Mutable references, and how they become plain values before any transformation or compiler sees a program.

A `Ref` is a cell that holds an array or a tracer. Under the trace that made it, reading and writing are plain Python.
Under a later trace they are the primitives `get` and `swap`, on the whole value. A call, loop or branch whose jaxpr
takes a reference is *discharged* as it is bound: the value is read before it, passed through it and written after it.
One that hands a reference to a custom derivative waits for as long as it can, since the backward pass may write to it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from cotan._core import hooks
from cotan._core.array import aval_handlers, to_array, typeof
from cotan._core.avals import AbstractValue, ShapedArray
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params, memoised
from cotan._core.lists import select, split_list
from cotan._core.primitive import Effect, Primitive
from cotan._core.source import with_user_line
from cotan._core.staging import StagingTrace, trace_closed
from cotan._core.trace import eval_trace, state
from cotan.interpreters import ad, batching, mlir
from cotan.lax._builtin import Builtin

_CALLS = ("jit", "remat2", "scan", "cond")  # the primitives that discharge themselves


class AbstractRef(AbstractValue):
    """The type of a reference to an array of type `inner_aval`."""

    __slots__ = ("inner_aval",)
    kind = "x"

    def __init__(self, inner_aval: ShapedArray, memory_space: Any = None, kind: Any = None) -> None:
        self.inner_aval = inner_aval

    shape = property(lambda self: self.inner_aval.shape)
    dtype = property(lambda self: self.inner_aval.dtype)
    ndim = property(lambda self: self.inner_aval.ndim)
    size = property(lambda self: self.inner_aval.size)
    weak_type = property(lambda self: self.inner_aval.weak_type)
    sharding = property(lambda self: self.inner_aval.sharding)
    vma = property(lambda self: self.inner_aval.vma)

    def update(self, **changes: Any) -> "AbstractRef":
        return AbstractRef(self.inner_aval.update(**changes))

    def to_tangent_aval(self) -> "AbstractRef":
        return AbstractRef(self.inner_aval.to_tangent_aval())

    def __eq__(self, other: object) -> bool:
        return type(other) is AbstractRef and self.inner_aval is other.inner_aval

    def __hash__(self) -> int:
        return hash(self.inner_aval)

    def str_short(self, short_dtypes: bool = False) -> str:
        return f"Ref{{{self.inner_aval.str_short(short_dtypes)}}}"

    __repr__ = str_short


def is_ref(x: Any) -> bool:
    """Whether `x` is a reference, or a tracer that stands for one."""
    return type(getattr(x, "aval", None)) is AbstractRef


def not_an_array() -> NoReturn:
    raise TypeError(with_user_line("A Ref is not an array. Read it with `ref[...]` first."))


class Cell:
    """Where a reference's value is kept. `cotan.ref.Ref` adds the indexing."""

    _value = None  # with `_numpy`, what an eager primitive asks of its operands

    def __init__(self, contents: Any) -> None:
        self.aval, self._contents, self._home = AbstractRef(typeof(contents)), contents, state.trace.main

    def _numpy(self) -> NoReturn:
        not_an_array()

    def _at_home(self) -> bool:
        return state.trace.main is self._home or state.trace is eval_trace

    def _load(self) -> Any:
        if self._contents is None:
            raise ValueError(with_user_line("This Ref was frozen or freed. Use the array that `freeze` returned."))
        return self._contents


aval_handlers[Cell] = lambda cell: cell.aval


class RefEffect(Effect):
    """The equation reads or writes a reference."""


class _Access(Builtin):
    cache_types = False
    _effects = frozenset({RefEffect()})

    def effects(self, *avals: Any) -> frozenset[Any]:
        return self._effects

    def bind(self, *args: Any, **params: Any) -> Any:
        if isinstance(args[0], Cell) and args[0]._at_home():
            return self.evaluate(*args)
        return super().bind(*args)


class Get(_Access):
    def abstract(self, ref: AbstractRef) -> ShapedArray:
        return ref.inner_aval

    def evaluate(self, ref: Cell) -> Any:
        return ref._load()

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return self.bind(*primals), self.bind(*tangents)

    def batch(self, args: Sequence[Any], dims: Sequence[Any]) -> Any:
        return self.bind(*args), dims[0]


class Swap(_Access):
    """Writes a value of the reference's type, and gives the one that was there."""

    def abstract(self, ref: AbstractRef, value: ShapedArray) -> ShapedArray:
        if (value.shape, value.dtype) != (ref.shape, ref.dtype):
            raise ValueError(f"swap needs a value of the type that {ref} holds, but got {value}.")
        return ref.inner_aval

    def evaluate(self, ref: Cell, value: Any) -> Any:
        self.infer([ref.aval, typeof(value)], {})
        old, ref._contents = ref._load(), to_array(value)
        return old

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        if type(tangents[0]) is ad.Zero:
            raise ValueError(
                with_user_line(
                    "A value that is being differentiated was written to a Ref from outside the differentiated "
                    "function. Make the Ref inside it, or write lax.stop_gradient of the value."
                )
            )
        return self.bind(*primals), self.bind(tangents[0], ad.instantiate_zeros(tangents[1]))

    def batch(self, args: Sequence[Any], dims: Sequence[Any]) -> Any:
        if dims[0] is None:
            raise ValueError(
                with_user_line(
                    "A value that differs between the examples of a vmap was written to a Ref that they all share. "
                    "Pass the Ref as a mapped argument, or make it inside the function."
                )
            )
        return self.bind(
            args[0], batching.move_batch_axis(args[1], batching.batch_size(args, dims), dims[1], dims[0])
        ), dims[0]


get_p, swap_p = Get("get"), Swap("swap")


class NoDerivative(Builtin):
    """The identity on the results of a call whose custom derivative was lost when its references were discharged."""

    def abstract(self, x: Any) -> Any:
        return x

    def expand(self, x: Any) -> Any:
        return x

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        raise NotImplementedError(
            with_user_line(
                "A function with a custom derivative that takes a Ref cannot be differentiated through a while_loop, "
                "or from outside the function that made the Ref. Use scan, or make the Ref outside and pass it in."
            )
        )

    def batch(self, args: Sequence[Any], dims: Sequence[Any]) -> Any:
        return self.bind(*args), dims[0]


no_derivative_p = NoDerivative("no_derivative")


class _Inlined(Primitive):
    """Stands in for a custom call that takes a reference, so that its `get`s and `swap`s can be reached."""

    multiple_results = True

    def __init__(self, eqn: JaxprEqn) -> None:
        if not any(jaxprs_in_params(eqn.params)):
            not_an_array()
        super().__init__(eqn.primitive.name)
        self.expand = mlir.lowerings[eqn.primitive]

    def bind(self, *args: Any, **params: Any) -> list[Any]:
        return [no_derivative_p.bind(x) for x in self.expand(*args, **params)]


def ref_inputs(jaxpr: ClosedJaxpr) -> list[bool]:
    return [type(var.aval) is AbstractRef for var in jaxpr.invars]


def takes_refs(jaxpr: ClosedJaxpr) -> bool:
    if (found := jaxpr.memo.get(takes_refs)) is None:
        found = jaxpr.memo[takes_refs] = any(ref_inputs(jaxpr))
    return found


def _is_custom_use(eqn: JaxprEqn) -> bool:
    """Whether an equation takes a reference that it cannot discharge itself."""
    return not isinstance(eqn.primitive, _Access) and eqn.primitive.name not in _CALLS and any(map(is_ref, eqn.invars))


@memoised
def _has_custom_use(jaxpr: Jaxpr) -> bool:
    users = [eqn for eqn in jaxpr.eqns if any(map(is_ref, eqn.invars))]
    return any(_is_custom_use(eqn) or any(map(_has_custom_use, jaxprs_in_params(eqn.params))) for eqn in users)


def must_discharge(args: Sequence[Any], *jaxprs: ClosedJaxpr) -> bool:
    """Whether a call of `jaxprs`, which all take `args`, has references that are to become values now."""
    if not takes_refs(jaxprs[0]):
        return False
    at_home = any(isinstance(x, Cell) and x._at_home() for x in args)
    return at_home or not any(_has_custom_use(jaxpr.jaxpr) for jaxpr in jaxprs)


@memoised
def discharge(jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, list[bool]]:
    """A jaxpr that takes values for references and also gives their last values; and which of them it changes."""
    if any(type(aval) is AbstractRef for aval in jaxpr.out_avals):
        raise ValueError(
            with_user_line(
                "Mutable array references cannot be returned from a traced function, or carried by a loop. "
                "Return `ref[...]`; a loop's body can simply close over the Ref."
            )
        )
    eqns = [eqn.replace(primitive=_Inlined(eqn)) if _is_custom_use(eqn) else eqn for eqn in jaxpr.eqns]
    flat, refs = jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns)), ref_inputs(jaxpr)

    def on_values(*values: Any) -> list[Any]:
        args = [Cell(x) if flag else x for x, flag in zip(values, refs)]
        return flat(*args) + [cell._load() for cell in select(refs, args)]

    pure = trace_closed(on_values, [aval.inner_aval if flag else aval for aval, flag in zip(jaxpr.in_avals, refs)])
    return pure, [new is not old for new, old in zip(pure.outvars[len(jaxpr.outvars) :], select(refs, pure.invars))]


def _read(ref: Any, used: bool) -> Any:
    if not isinstance(ref, Cell) or not isinstance(ref._home, StagingTrace) or not ref._home.ended:
        return get_p.bind(ref)
    # A custom call recorded a Ref of the very trace that is being discharged. That is harmless if it only passed it on.
    if used:
        raise NotImplementedError(
            with_user_line(
                "A Ref was used after the traced function that made it had returned, or inside a function with a "
                "custom derivative. Pass `ref[...]` instead."
            )
        )
    return hooks.zeros(ref.aval.inner_aval)


def through_values(
    args: Sequence[Any], jaxprs: Sequence[ClosedJaxpr], run: Callable[[list[Any], list[bool]], list[Any]]
) -> list[Any]:
    """Discharge one use of `jaxprs`, which all take `args`.

    `run(values, changed)` gives the outputs, followed by the last value of each reference that `changed` flags.
    """
    refs = select(map(is_ref, args), args)
    if len(set(map(id, refs))) < len(refs):
        raise ValueError(
            with_user_line(
                "Only one reference to a mutable array may reach a traced function, but the same Ref was passed "
                "twice, or was both closed over and passed as an argument."
            )
        )
    changed = [any(flags) for flags in zip(*[discharge(jaxpr)[1] for jaxpr in jaxprs])]
    used = any(not _Access._effects.isdisjoint(jaxpr.effects) for jaxpr in jaxprs)
    results = run([_read(x, used) if is_ref(x) else x for x in args], changed)
    outputs, values = split_list(results, len(results) - sum(changed))
    for ref, value in zip(select(changed, refs), values):
        swap_p.bind(ref, value)
    return outputs


@memoised
def discharged(jaxpr: ClosedJaxpr, changed: Sequence[bool]) -> ClosedJaxpr:
    """`discharge`, giving the last values of only the flagged references."""
    pure = discharge(jaxpr)[0]
    outputs, values = split_list(pure.outvars, len(jaxpr.outvars))
    return pure.replace(jaxpr=pure.jaxpr.replace(outvars=outputs + select(changed, values)))
