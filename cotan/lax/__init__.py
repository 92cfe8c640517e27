"""The primitives, and the functions that bind them without promoting types or broadcasting ranks."""

from cotan._core.lazy import lazy_attributes
from cotan.lax import (
    _addressing,
    _arithmetic,
    _barrier,
    _collective_functions,
    _collectives,
    _composite,
    _cond,
    _conv_functions,
    _convert,
    _convolution,
    _creation,
    _cumulative,
    _dot,
    _dynamic,
    _elementary,
    _fft,
    _gather,
    _geometry,
    _grouped_dot,
    _implicit,
    _logic,
    _loops,
    _messages,
    _placement,
    _pooling,
    _precision,
    _reduce_window,
    _reductions,
    _representation,
    _rng,
    _scan,
    _scatter,
    _shapes,
    _slicing,
    _sort,
    _special,
    _tokens,
    _while,
)
from cotan.lax._addressing import *
from cotan.lax._arithmetic import *
from cotan.lax._barrier import *
from cotan.lax._collective_functions import *
from cotan.lax._collectives import *
from cotan.lax._composite import *
from cotan.lax._cond import *
from cotan.lax._conv_functions import *
from cotan.lax._convert import *
from cotan.lax._convolution import *
from cotan.lax._creation import *
from cotan.lax._cumulative import *
from cotan.lax._dot import *
from cotan.lax._dynamic import *
from cotan.lax._elementary import *
from cotan.lax._fft import *
from cotan.lax._gather import *
from cotan.lax._geometry import *
from cotan.lax._grouped_dot import *
from cotan.lax._implicit import *
from cotan.lax._logic import *
from cotan.lax._loops import *
from cotan.lax._messages import *
from cotan.lax._placement import *
from cotan.lax._pooling import *
from cotan.lax._precision import *
from cotan.lax._reduce_window import *
from cotan.lax._reductions import *
from cotan.lax._representation import *
from cotan.lax._rng import *
from cotan.lax._scan import *
from cotan.lax._scatter import *
from cotan.lax._shapes import *
from cotan.lax._slicing import *
from cotan.lax._sort import *
from cotan.lax._special import *
from cotan.lax._tokens import *
from cotan.lax._while import *

__all__ = ["linalg"]
__all__ += _addressing.__all__
__all__ += _arithmetic.__all__
__all__ += _barrier.__all__
__all__ += _collective_functions.__all__
__all__ += _collectives.__all__
__all__ += _composite.__all__
__all__ += _cond.__all__
__all__ += _conv_functions.__all__
__all__ += _convert.__all__
__all__ += _convolution.__all__
__all__ += _creation.__all__
__all__ += _cumulative.__all__
__all__ += _dot.__all__
__all__ += _dynamic.__all__
__all__ += _elementary.__all__
__all__ += _fft.__all__
__all__ += _gather.__all__
__all__ += _geometry.__all__
__all__ += _grouped_dot.__all__
__all__ += _implicit.__all__
__all__ += _logic.__all__
__all__ += _loops.__all__
__all__ += _messages.__all__
__all__ += _placement.__all__
__all__ += _pooling.__all__
__all__ += _precision.__all__
__all__ += _reduce_window.__all__
__all__ += _reductions.__all__
__all__ += _representation.__all__
__all__ += _rng.__all__
__all__ += _scan.__all__
__all__ += _scatter.__all__
__all__ += _shapes.__all__
__all__ += _slicing.__all__
__all__ += _sort.__all__
__all__ += _special.__all__
__all__ += _tokens.__all__
__all__ += _while.__all__
__getattr__ = lazy_attributes(__name__, ["linalg"])
