"""Traces, which interpret primitives, and the tracers that carry their values."""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from cotan._core import errors
from cotan._core.array import Array, ArrayImpl, check_index, check_scalar, check_truth
from cotan._core.source import Source
from cotan._core.typing import Params

if TYPE_CHECKING:
    from cotan._core.primitive import Primitive


class Trace:
    """An interpreter. Every `bind` goes to the current one, which usually passes work on to its parent."""

    staging = False  # whether this trace, or one under it, records a program
    ended = False
    parent_trace: Any = None

    def process_primitive(self, primitive: "Primitive", args: Sequence[Any], params: Params) -> Any:
        raise NotImplementedError

    @property
    def main(self) -> object:
        """Equal for two traces when they belong to one use of a transformation."""
        return getattr(self, "tag", self)


class EvalTrace(Trace):
    """The bottom of every stack of traces: it computes."""

    def process_primitive(self, primitive: "Primitive", args: Sequence[Any], params: Params) -> Any:
        return primitive.run(args, params)


class TraceTag:
    """Marks the tracers of one use of a transformation, which a custom rule may re-enter with a new trace."""

    __slots__ = ("ended",)

    def __init__(self) -> None:
        self.ended = False


eval_trace = EvalTrace()


class _State(threading.local):
    trace: Trace = eval_trace
    axes: tuple[tuple[Hashable, int], ...] = ()  # the named axes in scope, with their sizes
    source: Source | None = None  # the line to blame, while a recorded program is being replayed


state = _State()


class set_current_trace:
    """A context in which `bind` goes to `trace`."""

    __slots__ = ("trace", "previous")

    def __init__(self, trace: Trace, check_leaks: bool = False) -> None:
        self.trace = trace

    def __enter__(self) -> Any:
        self.previous = state.trace
        state.trace = self.trace
        return self.trace

    def __exit__(self, *exception: object) -> None:
        state.trace = self.previous


_reopened: collections.Counter[Any] = collections.Counter()  # how many contexts hold each ended trace open
_reopening = threading.Lock()


@contextlib.contextmanager
def reopened(owners: Iterable[Any]) -> Iterator[None]:
    """A context in which the tracers of these traces or tags can be used, although they may have ended.

    A custom rule does that, and it belongs to a cached jaxpr that several threads may differentiate at once.
    """
    with _reopening:
        held = {owner for owner in owners if owner.ended or owner in _reopened}
        for owner in held:
            _reopened[owner] += 1
            owner.ended = False
    try:
        yield
    finally:
        with _reopening:
            for owner in held:
                _reopened[owner] -= 1
                if not _reopened[owner]:
                    del _reopened[owner]
                    owner.ended = True


@contextlib.contextmanager
def named_axis(name: Hashable, size: int) -> Iterator[None]:
    """Bring a named axis into scope, for collectives."""
    previous = state.axes
    if name is not None:
        state.axes = (*previous, (name, size))
    try:
        yield
    finally:
        state.axes = previous


class _EagerWherePossible(Trace):
    def __init__(self, parent: Trace) -> None:
        self.parent_trace = parent

    def process_primitive(self, primitive: "Primitive", args: Sequence[Any], params: Params) -> Any:
        trace = self.parent_trace if any(isinstance(x, Tracer) for x in args) else eval_trace
        with set_current_trace(trace):
            return trace.process_primitive(primitive, args, params)


@contextlib.contextmanager
def ensure_compile_time_eval() -> Iterator[None]:
    """A context in which operations on concrete values are computed at once, even under `jit`."""
    with set_current_trace(_EagerWherePossible(state.trace)):
        yield


class Tracer(Array):
    """A stand-in for an array while a transformation runs a function."""

    __slots__ = ("_trace",)
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]
    _trace: Any

    def to_concrete_value(self) -> Any:
        """The concrete array that this stands for, or None if there is none."""
        return None

    def _demanded(self) -> Any:
        """`to_concrete_value` for a caller that fails without one, so that it is worth some work to find."""
        return self.to_concrete_value()

    def _origin(self) -> str:
        return ""

    def _describe(self) -> str:
        return f"traced array with shape {self.aval.str_short()}.{self._origin()}"

    def _concrete(self, conversion: str) -> Any:
        value = self._demanded()
        if value is None:
            raise errors.ConcretizationTypeError(self, f"The problem arose with the `{conversion}` function.")
        return value

    def __bool__(self) -> bool:
        check_truth(self)
        value = self._demanded()
        if value is None:
            raise errors.TracerBoolConversionError(self)
        return bool(value)

    def __int__(self) -> int:
        check_scalar(self, "int")
        return int(self._concrete("int"))

    def _refuse_inexact(self, conversion: str) -> NoReturn:
        """Even a known value must not get out, because its derivative would be lost in silence."""
        check_scalar(self, conversion)
        raise errors.ConcretizationTypeError(
            self,
            f"The problem arose with the `{conversion}` function, which `math` calls too.",
            "Use `.astype` and cotan.numpy instead. To read the number, return it (from grad, with has_aux=True); "
            "if it is a setting, make its argument static (static_argnums).",
        )

    def __float__(self) -> float:
        self._refuse_inexact("float")

    def __complex__(self) -> complex:
        self._refuse_inexact("complex")

    def __index__(self) -> int:
        check_index(self)
        value = self._demanded()
        if value is None:
            raise errors.TracerIntegerConversionError(self)
        return int(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise errors.TracerArrayConversionError(self)

    def __reduce__(self) -> Any:
        raise errors.ConcretizationTypeError(self, "A traced value cannot be pickled.")

    def __copy__(self) -> "Tracer":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tracer":
        return self

    def _contents(self) -> str:
        """The numbers inside, for `print` to show, or nothing if they are not known yet."""
        return ""

    def __repr__(self) -> str:
        contents = self._contents()
        return f"{type(self).__name__}<{self.aval}>" + (f"({contents})" if contents else "")

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if (value := self._demanded()) is None:
            way_out = f'To see it when the program runs, use cotan.debug.print("{{:{spec}}}", x).'
            raise errors.ConcretizationTypeError(self, "The problem arose in formatting it.", way_out)
        return format(value, spec)


def labelled_contents(label: str, x: Any) -> str:
    """`label=numbers` for a value that a tracer wraps, or nothing if it has no numbers yet."""
    if isinstance(x, Tracer):
        return f"{label}={x!r}" if x._contents() else ""
    return f"{label}={x!r}" if isinstance(x, ArrayImpl) and x.is_deleted() else f"{label}={x}"


def concrete_value(x: Any) -> Any:
    """`x` itself if it is concrete, the value behind a tracer that has one, or else None."""
    return x.to_concrete_value() if isinstance(x, Tracer) else x


def concrete_or_error(force: Callable[[Any], Any] | None, val: Any, context: str = "") -> Any:
    """`force(val)`, or a `ConcretizationTypeError` that mentions `context` if `val` has no value yet."""
    if isinstance(val, Tracer):
        if (known := val._demanded()) is None:
            raise errors.ConcretizationTypeError(val, context)
        val = known
    return val if force is None else force(val)


def concrete_numpy(x: Any) -> np.ndarray | None:
    """The elements of a value that is not a tracer, for shortcuts taken while tracing. Do not write to them."""
    if isinstance(x, Tracer):
        return None
    return x._numpy() if isinstance(x, ArrayImpl) else np.asarray(x)
