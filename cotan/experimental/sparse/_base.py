"""What every sparse format shares."""

import abc
import copy
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import DType, Shape


class SparseEfficiencyError(ValueError):
    """An operation would store far more than its operand does."""


class SparseEfficiencyWarning(UserWarning):
    """An operation stores far more than its operand does."""


class SparseInfo(NamedTuple):
    """The static part of a BCOO or BCSR array."""

    shape: Shape
    indices_sorted: bool = False
    unique_indices: bool = False


def refuse(kind: type[Exception], message: str) -> NoReturn:
    raise kind(with_user_line(message))


def checked_shape(shape: Sequence[int]) -> Shape:
    sizes = tuple(map(operator.index, shape))
    if any(size < 0 for size in sizes):
        refuse(ValueError, f"The shape of a sparse array cannot have negative sizes, got {sizes}.")
    return sizes


def check_layout(shape: Shape, n_batch: int, n_dense: int) -> None:
    if min(n_batch, n_dense) < 0 or n_batch + n_dense > len(shape):
        refuse(ValueError, f"n_batch={n_batch} and n_dense={n_dense} do not fit an array of shape {shape}.")


def is_sparse(x: Any) -> bool:
    return isinstance(x, JAXSparse)


def densified(x: Any) -> Any:
    return x.todense() if is_sparse(x) else x


class JAXSparse(abc.ABC):
    """The base of the sparse formats. Each is a pytree whose leaves are its buffers, `data` first."""

    _buffers: ClassVar[tuple[str, ...]] = ("data",)
    _static: ClassVar[tuple[str, ...]] = ("shape",)
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # so that `numpy_array @ sparse` comes to us

    data: Array
    shape: Shape

    def __init__(self, args: Sequence[Any], *, shape: Sequence[int]) -> None:
        self.shape = checked_shape(shape)

    @property
    @abc.abstractmethod
    def nse(self) -> int:
        """The number of stored entries, padding included."""

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def _layout_text(self) -> str:
        return f"nse={self.nse}"

    def __repr__(self) -> str:
        try:
            return f"{type(self).__name__}({self.dtype}{list(self.shape)}, {self._layout_text()})"
        except (AttributeError, IndexError):  # `tree.map` can put anything in place of the buffers
            return f"{type(self).__name__}(<invalid>)"

    @abc.abstractmethod
    def todense(self) -> Array:
        """The same values as an ordinary array."""

    @abc.abstractmethod
    def transpose(self, axes: Sequence[int] | None = None) -> Any:
        """The array with its axes permuted; by default, reversed."""

    def block_until_ready(self) -> Self:
        """Wait until the buffers have been computed."""
        for buffer in self.tree_flatten()[0]:
            buffer.block_until_ready()
        return self

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        """The buffers, and the static attributes."""
        buffers = tuple(getattr(self, name) for name in self._buffers)
        return buffers, tuple((name, getattr(self, name)) for name in self._static)

    @classmethod
    def tree_unflatten(cls, aux_data: Any, children: Sequence[Any]) -> Self:
        """The inverse of `tree_flatten`. It checks nothing, since the leaves need not be arrays."""
        made = object.__new__(cls)
        vars(made).update(aux_data)
        vars(made).update(zip(cls._buffers, children, strict=True))
        return made

    def _replace(self, **attributes: Any) -> Self:
        made = copy.copy(self)
        vars(made).update(attributes)
        return made

    def _unsupported(self, *args: Any, **kwargs: Any) -> Any:
        refuse(NotImplementedError, f"{type(self).__name__} does not have this operation. Use BCOO, or `.todense()`.")

    __neg__ = __pos__ = __getitem__ = sum = _unsupported
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _unsupported
