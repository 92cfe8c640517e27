"""The types of tokens. Effects stay in order by themselves, so a token is just an empty array of booleans."""

from typing import Any

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import ArrayImpl
from cotan._core.avals import ShapedArray


class _ByType(type):
    holder: type

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, cls.holder) and (x.shape, x.dtype) == ((0,), dtypes.bool_)  # type: ignore[attr-defined]


class AbstractToken(metaclass=_ByType):
    """The abstract value of a token."""

    holder = ShapedArray

    def __new__(cls) -> Any:
        return ShapedArray((0,), dtypes.bool_)


class Token(metaclass=_ByType):
    """What `lax.create_token` gives."""

    holder = ArrayImpl

    def __new__(cls, buf: Any = None) -> Any:
        return lax.create_token()
