"""The primitives, and the functions that bind them without promoting types or broadcasting ranks."""

from cotan._core.lazy import lazy_attributes
from cotan.lax import (
    _arithmetic,
    _convert,
    _creation,
    _elementary,
    _logic,
    _reductions,
    _shapes,
    _slicing,
)
from cotan.lax._arithmetic import *
from cotan.lax._convert import *
from cotan.lax._creation import *
from cotan.lax._elementary import *
from cotan.lax._logic import *
from cotan.lax._reductions import *
from cotan.lax._shapes import *
from cotan.lax._slicing import *

__all__ = ["linalg"]
__all__ += _arithmetic.__all__
__all__ += _convert.__all__
__all__ += _creation.__all__
__all__ += _elementary.__all__
__all__ += _logic.__all__
__all__ += _reductions.__all__
__all__ += _shapes.__all__
__all__ += _slicing.__all__
__getattr__ = lazy_attributes(__name__, ["linalg"])
