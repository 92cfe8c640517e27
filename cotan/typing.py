"""Types for annotating functions that take arrays."""

from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from cotan._core.array import Array


@runtime_checkable
class _HasDType(Protocol):
    @property
    def dtype(self) -> np.dtype: ...


ArrayLike: TypeAlias = Array | np.ndarray | np.bool_ | np.number | bool | int | float | complex
DTypeLike: TypeAlias = str | type[Any] | np.dtype | _HasDType

__all__ = ["ArrayLike", "DTypeLike"]
