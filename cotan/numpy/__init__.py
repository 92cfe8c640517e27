"""NumPy's functions on Cotan's arrays, which can be traced, differentiated and compiled."""

from cotan.numpy import (
    _arithmetic,
    _dtypes,
    _einsum,
    _elementary,
    _logic,
    _operators,
    _products,
    _reductions,
    _rounding,
    _ufunc,
    _ufuncs,
)
from cotan.numpy._arithmetic import *
from cotan.numpy._dtypes import *
from cotan.numpy._einsum import *
from cotan.numpy._elementary import *
from cotan.numpy._logic import *
from cotan.numpy._operators import *
from cotan.numpy._products import *
from cotan.numpy._reductions import *
from cotan.numpy._rounding import *
from cotan.numpy._ufunc import *
from cotan.numpy._ufuncs import *

__all__: list[str] = []
__all__ += _arithmetic.__all__
__all__ += _dtypes.__all__
__all__ += _einsum.__all__
__all__ += _elementary.__all__
__all__ += _logic.__all__
__all__ += _operators.__all__
__all__ += _products.__all__
__all__ += _reductions.__all__
__all__ += _rounding.__all__
__all__ += _ufunc.__all__
__all__ += _ufuncs.__all__
