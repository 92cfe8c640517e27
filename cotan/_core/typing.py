"""Names for the loose types that JAX's interface accepts."""

from collections.abc import Sequence
from typing import Any, TypeAlias

ArrayLike: TypeAlias = Any  # an Array, a tracer, a NumPy array or a Python scalar
DType: TypeAlias = Any  # a NumPy dtype or an ExtendedDType
DTypeLike: TypeAlias = Any
PyTree: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = Sequence[int]
Params: TypeAlias = dict[str, Any]
