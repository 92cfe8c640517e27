"""`Operation`: one step of a program, as users see it. It is a view of a jaxpr's input, constant or equation."""

import dataclasses
import enum
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from cotan._core import config
from cotan._core.array import to_array
from cotan._core.avals import same_type
from cotan._core.primitive import Primitive
from cotan._core.sizes import is_symbolic
from cotan.lax._builtin import Builtin
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._types import WIDE


class Kind(enum.StrEnum):
    """What an operation does. Each equals its name as a string, and its position is its code in the wire format."""

    parameter = enum.auto()
    constant = enum.auto()
    unary = enum.auto()
    binary = enum.auto()
    iota = enum.auto()
    broadcast = enum.auto()
    broadcast_in_dim = enum.auto()
    reshape = enum.auto()
    transpose = enum.auto()
    reduce = enum.auto()
    gather = enum.auto()
    scatter_add = enum.auto()
    sparse_cross_entropy = enum.auto()
    dot_general = enum.auto()
    compare = enum.auto()
    select = enum.auto()
    custom_call = enum.auto()
    scan = enum.auto()
    projection = enum.auto()
    primitive = enum.auto()


# The primitives of each kind. Where there are several, the wire format stores a position in this list.
PRIMITIVES_OF = {
    Kind.unary: ("neg", "abs", "exp", "log", "sqrt", "tanh", "sin", "cos", "tan"),
    Kind.binary: ("add", "sub", "mul", "div", "max", "min", "pow"),
    Kind.iota: ("iota",),
    Kind.broadcast: ("broadcast_in_dim",),
    Kind.broadcast_in_dim: ("broadcast_in_dim",),
    Kind.reshape: ("reshape",),
    Kind.transpose: ("transpose",),
    Kind.reduce: ("reduce_sum", "reduce_max", "reduce_min"),
    Kind.gather: ("gather",),
    Kind.scatter_add: ("scatter-add",),
    Kind.sparse_cross_entropy: ("sparse_cross_entropy",),
    Kind.dot_general: ("dot_general",),
    Kind.compare: ("eq", "ne", "lt", "le", "gt", "ge"),
    Kind.select: ("select_n",),
    Kind.custom_call: ("custom_call",),
    Kind.scan: ("scan",),
}
_KIND_OF = {name: kind for kind, names in PRIMITIVES_OF.items() for name in names}


def kind_of(primitive: Primitive, params: Mapping[str, Any]) -> Kind:
    kind = _KIND_OF.get(primitive.name, Kind.primitive) if isinstance(primitive, Builtin) else Kind.primitive
    if kind is Kind.broadcast_in_dim:
        rank, kept = len(params["shape"]), params["broadcast_dimensions"]
        if tuple(kept) == tuple(range(rank - len(kept), rank)):
            return Kind.broadcast
    return kind


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Operation:
    """One step of a program.

    `result` is a `Spec`, or a tuple of them from which projections pick. `operands` are the ids of earlier operations.
    `name` is a parameter's name, a custom call's target, or else the primitive's name.
    """

    id: int
    result: Any
    kind: Kind
    name: str
    operands: tuple[int, ...] = ()
    value: Any = None  # a constant's array
    index: Any = None  # which result a projection picks
    eqn: Any = None  # the `JaxprEqn`, if there is a primitive

    @property
    def primitive(self) -> Any:
        """The Cotan primitive, unless this is a parameter, a constant or a projection."""
        return None if self.eqn is None else self.eqn.primitive

    @property
    def params(self) -> Mapping[str, Any]:
        """The primitive's parameters."""
        return types.MappingProxyType({} if self.eqn is None else self.eqn.params)

    def evaluate(self, *args: Any) -> Any:
        """The result for these arrays, under whatever transformations are current."""
        if self.eqn is not None:
            return self.eqn.primitive.bind(*args, **self.eqn.primitive.get_bind_params(self.eqn.params))
        if self.kind is Kind.parameter:
            raise TypeError(f"The parameter {self.name!r} has no value of its own; the caller gives it one.")
        return self.value if self.index is None else args[0][self.index]

    def _checked(self, x: Any) -> Any:
        """An argument for this parameter, as an array of its type."""
        wanted = self.result.aval
        if type(x) in (int, float) and wanted.kind in ("iufc" if type(x) is int else "fc"):
            x = np.asarray(x, wanted.dtype)
        with config.enable_x64(wanted.dtype in WIDE):  # otherwise NumPy's default widths are narrowed, as elsewhere
            x = to_array(x)
        if is_symbolic(*wanted.shape):  # the call solves for the sizes of all its arguments together
            wanted = wanted.update(shape=x.aval.shape)
        if not same_type(x.aval, wanted):
            kind = ErrorKind.ShapeMismatch if x.aval.dtype == wanted.dtype else ErrorKind.DTypeMismatch
            raise ProgramError(kind, f"The parameter {self.name!r} has type {self.result}, but got {x.aval}.")
        return x

    def __repr__(self) -> str:
        words = [self.name, *(f"%{operand}" for operand in self.operands)]
        if self.kind in (Kind.parameter, Kind.custom_call):
            words[0] = f"{self.kind} {self.name!r}"
        elif self.kind is Kind.constant and not self.result.shape and self.result.aval.kind in "biufc":
            words.append(str(self.value))
        elif self.kind is Kind.projection:
            words.append(str(self.index))
        return f"%{self.id}: {self.result} = {' '.join(words)}"
