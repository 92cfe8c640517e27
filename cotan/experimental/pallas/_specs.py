"""How users describe grids, blocks and scratch memory."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan.lax._refs import AbstractRef


@dataclasses.dataclass(frozen=True)
class Blocked:
    """An axis of a block whose index map counts in blocks. A plain integer means the same."""

    block_size: int


@dataclasses.dataclass(frozen=True)
class Element:
    """An axis of a block whose index map counts in elements, of the array with `padding` added before and after."""

    block_size: int
    padding: tuple[int, int] = (0, 0)


@dataclasses.dataclass(frozen=True)
class Squeezed:
    """An axis of size 1 that the kernel does not see. None means the same."""


@dataclasses.dataclass(frozen=True)
class BoundedSlice:
    """An axis whose index map gives a `Slice`. As in JAX, `pallas_call` refuses it; use `Element`."""

    block_size: int


@dataclasses.dataclass(frozen=True)
class Indirect:
    """An axis whose index map gives an array of positions. As in JAX, `pallas_call` refuses it; index the Ref."""

    block_size: int


BlockDim: TypeAlias = Element | Squeezed | Blocked | BoundedSlice | Indirect
squeezed = Squeezed()


class NoBlockSpec:
    def __repr__(self) -> str:
        return "NoBlockSpec"


no_block_spec = NoBlockSpec()


@dataclasses.dataclass
class BlockSpec:
    """The block of an array that a kernel gets: `index_map(*program_ids)` says which one of shape `block_shape`.

    With no shape it is the whole array, and with no map it is the first block. The other two are hints, and unused.
    """

    block_shape: Sequence[Any] | None = None
    index_map: Callable[..., Any] | None = None
    pipeline_mode: Any = None
    memory_space: Any = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass
class GridSpec:
    """Four of `pallas_call`'s arguments in one object."""

    grid: Any = ()
    in_specs: Any = no_block_spec
    out_specs: Any = no_block_spec
    scratch_shapes: Any = ()

    def __post_init__(self) -> None:
        self.grid = tuple(self.grid) if isinstance(self.grid, (tuple, list)) else (self.grid,)


class MemorySpace(enum.Enum):
    """Where a block is kept. Cotan's compiler decides that, so all are alike. Call one to describe scratch memory."""

    ANY = "any"
    DEFAULT = "default"
    ERROR = "error"
    INDEX = "index"
    KEY = "key"
    HOST = "host"

    def __call__(self, shape: Sequence[int], dtype: Any) -> "MemoryRef":
        return MemoryRef(ShapedArray(tuple(shape), dtypes.checked(dtype)), self)


ANY = MemorySpace.ANY


@dataclasses.dataclass(frozen=True)
class MemoryRef:
    """The type of some scratch memory. A `ShapeDtypeStruct` serves as well."""

    inner_aval: Any
    memory_space: Any

    shape = property(lambda self: self.inner_aval.shape)
    dtype = property(lambda self: self.inner_aval.dtype)

    def get_array_aval(self) -> Any:
        return self.inner_aval

    def get_ref_aval(self) -> AbstractRef:
        return AbstractRef(self.inner_aval)


@runtime_checkable
class CompilerParams(Protocol):
    """Options for one of JAX's kernel compilers. `pallas_call` takes any, and needs none."""

    __dataclass_fields__: Any
