"""The program IR: a jaxpr is a list of equations over typed variables."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from cotan._core.config import settings
from cotan._core.primitive import Primitive, no_effects
from cotan._core.source import Source
from cotan._core.trace import state
from cotan._core.typing import Params

P = ParamSpec("P")
T = TypeVar("T")


class Var:
    """A variable, which one input or one equation defines."""

    __slots__ = ("aval",)

    def __init__(self, aval: Any) -> None:
        self.aval = aval

    def __repr__(self) -> str:
        return f"Var(id={id(self)}):{self.aval.str_short()}"


class DropVar(Var):
    """An output that nothing reads."""

    __slots__ = ()


class Literal:
    """A scalar constant written into an equation."""

    __slots__ = ("val", "aval")

    def __init__(self, val: Any, aval: Any) -> None:
        self.val, self.aval = val, aval

    def __repr__(self) -> str:
        return f"Literal({self.val})"


Atom = Var | Literal


class JaxprEqn:
    """`outvars = primitive[params] invars`, with its effects and the user's line."""

    __slots__ = ("invars", "outvars", "primitive", "params", "effects", "source_info")

    def __init__(
        self,
        invars: Sequence[Any],
        outvars: Sequence[Var],
        primitive: Primitive,
        params: Params,
        effects: frozenset[Any] = no_effects,
        source_info: Source | None = None,
    ) -> None:
        self.invars, self.outvars, self.primitive, self.params = invars, outvars, primitive, params
        self.effects, self.source_info = effects, source_info

    def replace(self, **changes: Any) -> "JaxprEqn":
        return JaxprEqn(**{name: getattr(self, name) for name in self.__slots__} | changes)

    def __repr__(self) -> str:
        from cotan._core.printing import format_equation

        return format_equation(self)


class Jaxpr:
    """A program. It is immutable, so `memo` can hold whatever has been derived from it."""

    __slots__ = ("constvars", "invars", "outvars", "eqns", "effects", "debug_info", "memo", "__weakref__")

    def __init__(
        self,
        constvars: Iterable[Var],
        invars: Iterable[Var],
        outvars: Iterable[Any],
        eqns: Iterable[JaxprEqn],
        effects: Iterable[Any] | None = None,
        debug_info: Any = None,
    ) -> None:
        self.constvars, self.invars, self.outvars = list(constvars), list(invars), list(outvars)
        self.eqns = list(eqns)
        found = [eqn.effects for eqn in self.eqns if eqn.effects]
        self.effects: frozenset[Any] = frozenset(effects or ()).union(*found)
        self.debug_info = debug_info
        self.memo: dict[Any, Any] = {}

    def replace(self, **changes: Any) -> "Jaxpr":
        fields = ("constvars", "invars", "outvars", "eqns", "debug_info")
        return Jaxpr(**{name: getattr(self, name) for name in fields} | changes)

    def pretty_print(self, **options: Any) -> str:
        from cotan._core.printing import format_jaxpr

        return format_jaxpr(self, source_info=options.get("source_info", False))

    __repr__ = pretty_print


class ClosedJaxpr:
    """A jaxpr with the values of its constants."""

    __slots__ = ("jaxpr", "consts", "memo", "__weakref__")

    def __init__(self, jaxpr: Jaxpr, consts: Iterable[Any]) -> None:
        self.jaxpr, self.consts = jaxpr, list(consts)
        self.memo: dict[Any, Any] = {}

    @property
    def in_avals(self) -> list[Any]:
        return [var.aval for var in self.jaxpr.invars]

    @property
    def out_avals(self) -> list[Any]:
        return [atom.aval for atom in self.jaxpr.outvars]

    @property
    def literals(self) -> list[Any]:
        return self.consts

    @property
    def eqns(self) -> list[JaxprEqn]:
        return self.jaxpr.eqns

    @property
    def invars(self) -> list[Var]:
        return self.jaxpr.invars

    @property
    def outvars(self) -> list[Any]:
        return self.jaxpr.outvars

    @property
    def effects(self) -> frozenset[Any]:
        return self.jaxpr.effects

    def replace(self, *, jaxpr: Jaxpr | None = None, consts: Iterable[Any] | None = None) -> "ClosedJaxpr":
        return ClosedJaxpr(self.jaxpr if jaxpr is None else jaxpr, self.consts if consts is None else consts)

    def __call__(self, *args: Any) -> list[Any]:
        return eval_jaxpr(self.jaxpr, self.consts, *args)

    def pretty_print(self, **options: Any) -> str:
        return self.jaxpr.pretty_print(**options)

    __repr__ = pretty_print


def memoised(function: Callable[P, T]) -> Callable[P, T]:
    """Remember a function of a jaxpr, and of hashable or list arguments, for as long as the jaxpr lives."""

    @functools.wraps(function)
    def remembering(*args: Any, **kwargs: Any) -> T:
        rest = [tuple(x) if type(x) is list else x for x in (*args[1:], *kwargs.values())]
        key = (function, settings.key, state.axes, *kwargs, *rest)
        memo = args[0].memo
        if key not in memo:
            memo[key] = function(*args, **kwargs)
        return memo[key]

    return remembering


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any, propagate_source_info: bool = True) -> list[Any]:
    """Run a jaxpr by binding each equation, under whatever transformations are current."""
    if len(args) != len(jaxpr.invars) or len(consts) != len(jaxpr.constvars):
        raise TypeError(
            f"The jaxpr takes {len(jaxpr.constvars)} constants and {len(jaxpr.invars)} arguments, "
            f"but got {len(consts)} and {len(args)}."
        )
    env = dict(zip(jaxpr.constvars, consts))
    env.update(zip(jaxpr.invars, args))
    # Only real values are worth freeing early.
    last_uses = None if state.trace.staging else _last_uses(jaxpr)
    outer_source = state.source
    try:
        for eqn in jaxpr.eqns:
            primitive = eqn.primitive
            inputs = [x.val if type(x) is Literal else env[x] for x in eqn.invars]
            if propagate_source_info:
                state.source = eqn.source_info or outer_source
            result = primitive.bind(*inputs, **primitive.get_bind_params(eqn.params))
            if primitive.multiple_results:
                env.update(zip(eqn.outvars, result, strict=True))
            else:
                env[eqn.outvars[0]] = result
            if last_uses is not None:
                for var in last_uses.get(eqn, ()):
                    del env[var]
    finally:
        state.source = outer_source
    return [x.val if type(x) is Literal else env[x] for x in jaxpr.outvars]


def _last_uses(jaxpr: Jaxpr) -> dict[JaxprEqn, list[Var]]:
    if _last_uses not in jaxpr.memo:
        seen = set(jaxpr.outvars)
        found: dict[JaxprEqn, list[Var]] = {}
        for eqn in reversed(jaxpr.eqns):
            for atom in eqn.invars:
                if type(atom) is not Literal and atom not in seen:
                    seen.add(atom)
                    found.setdefault(eqn, []).append(atom)
        jaxpr.memo[_last_uses] = found
    return jaxpr.memo[_last_uses]


def consts_to_inputs(jaxpr: Jaxpr) -> ClosedJaxpr:
    """The jaxpr with its constants turned into leading inputs."""
    return ClosedJaxpr(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), [])


def jaxprs_in_params(params: Params) -> Iterator[Jaxpr]:
    """Every jaxpr among an equation's parameters."""
    for value in params.values():
        for item in value if isinstance(value, (tuple, list)) else (value,):
            if isinstance(item, ClosedJaxpr):
                yield item.jaxpr
            elif isinstance(item, Jaxpr):
                yield item


def all_equations(jaxpr: Jaxpr, opaque: str | None = None) -> Iterator[JaxprEqn]:
    """The equations of a jaxpr and of those inside it, each once. It does not enter the primitive named `opaque`."""
    pending, seen = [jaxpr], {jaxpr}
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            for inner in () if eqn.primitive.name == opaque else jaxprs_in_params(eqn.params):
                if inner not in seen:
                    seen.add(inner)
                    pending.append(inner)


def map_equations(value: Any, replacements: Callable[[JaxprEqn], Sequence[JaxprEqn]]) -> Any:
    """A jaxpr, or a parameter that may hold some, with `replacements(eqn)` in place of each equation at any depth."""
    if type(value) is tuple:
        return tuple(map_equations(item, replacements) for item in value)
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=map_equations(value.jaxpr, replacements))
    if not isinstance(value, Jaxpr):
        return value
    eqns: list[JaxprEqn] = []
    for eqn in value.eqns:
        eqns += replacements(eqn.replace(params={key: map_equations(x, replacements) for key, x in eqn.params.items()}))
    return value.replace(eqns=eqns)
