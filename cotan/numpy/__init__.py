"""NumPy's functions on Cotan's arrays, which can be traced, differentiated and compiled."""

from cotan._core.lazy import lazy_attributes
from cotan.numpy import (
    _apply,
    _arithmetic,
    _axes,
    _bits,
    _calculus,
    _conversion,
    _convolve,
    _creation,
    _dtypes,
    _editing,
    _einsum,
    _elementary,
    _floats,
    _histograms,
    _index_helpers,
    _interchange,
    _io,
    _joining,
    _logic,
    _methods,
    _nan_reductions,
    _operators,
    _padding,
    _polynomials,
    _products,
    _quantiles,
    _ranges,
    _reductions,
    _rounding,
    _searching,
    _sets,
    _sorting,
    _special,
    _statistics,
    _take,
    _triangles,
    _ufunc,
    _ufuncs,
    _vectorize,
    _windows,
)
from cotan.numpy._apply import *
from cotan.numpy._arithmetic import *
from cotan.numpy._axes import *
from cotan.numpy._bits import *
from cotan.numpy._calculus import *
from cotan.numpy._conversion import *
from cotan.numpy._convolve import *
from cotan.numpy._creation import *
from cotan.numpy._dtypes import *
from cotan.numpy._editing import *
from cotan.numpy._einsum import *
from cotan.numpy._elementary import *
from cotan.numpy._floats import *
from cotan.numpy._histograms import *
from cotan.numpy._index_helpers import *
from cotan.numpy._interchange import *
from cotan.numpy._io import *
from cotan.numpy._joining import *
from cotan.numpy._logic import *
from cotan.numpy._methods import *
from cotan.numpy._nan_reductions import *
from cotan.numpy._operators import *
from cotan.numpy._padding import *
from cotan.numpy._polynomials import *
from cotan.numpy._products import *
from cotan.numpy._quantiles import *
from cotan.numpy._ranges import *
from cotan.numpy._reductions import *
from cotan.numpy._rounding import *
from cotan.numpy._searching import *
from cotan.numpy._sets import *
from cotan.numpy._sorting import *
from cotan.numpy._special import *
from cotan.numpy._statistics import *
from cotan.numpy._take import *
from cotan.numpy._triangles import *
from cotan.numpy._ufunc import *
from cotan.numpy._ufuncs import *
from cotan.numpy._vectorize import *
from cotan.numpy._windows import *

__all__ = ["fft", "linalg"]
__all__ += _apply.__all__
__all__ += _arithmetic.__all__
__all__ += _axes.__all__
__all__ += _bits.__all__
__all__ += _calculus.__all__
__all__ += _conversion.__all__
__all__ += _convolve.__all__
__all__ += _creation.__all__
__all__ += _dtypes.__all__
__all__ += _editing.__all__
__all__ += _einsum.__all__
__all__ += _elementary.__all__
__all__ += _floats.__all__
__all__ += _histograms.__all__
__all__ += _index_helpers.__all__
__all__ += _interchange.__all__
__all__ += _io.__all__
__all__ += _joining.__all__
__all__ += _logic.__all__
__all__ += _methods.__all__
__all__ += _nan_reductions.__all__
__all__ += _operators.__all__
__all__ += _padding.__all__
__all__ += _polynomials.__all__
__all__ += _products.__all__
__all__ += _quantiles.__all__
__all__ += _ranges.__all__
__all__ += _reductions.__all__
__all__ += _rounding.__all__
__all__ += _searching.__all__
__all__ += _sets.__all__
__all__ += _sorting.__all__
__all__ += _special.__all__
__all__ += _statistics.__all__
__all__ += _take.__all__
__all__ += _triangles.__all__
__all__ += _ufunc.__all__
__all__ += _ufuncs.__all__
__all__ += _vectorize.__all__
__all__ += _windows.__all__
__getattr__ = lazy_attributes(__name__, ["fft", "linalg"])
