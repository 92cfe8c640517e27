"""The primitives, and the functions that bind them without promoting types or broadcasting ranks."""

from cotan.lax import (
    _creation,
    _reductions,
    _shapes,
    _slicing,
)
from cotan.lax._creation import *
from cotan.lax._reductions import *
from cotan.lax._shapes import *
from cotan.lax._slicing import *

__all__: list[str] = []
__all__ += _creation.__all__
__all__ += _reductions.__all__
__all__ += _shapes.__all__
__all__ += _slicing.__all__
