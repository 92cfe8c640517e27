"""Programs as values: typed graphs that can be built, inspected, transformed, stored and compiled."""

from cotan._core import dtypes as _dtypes
from cotan._core.lazy import lazy_attributes as _lazy_attributes
from cotan.program._builder import Builder, define
from cotan.program._errors import ErrorKind, ProgramError, WireError, WireKind
from cotan.program._layers import embedding, sparse_cross_entropy, sparse_cross_entropy_mean
from cotan.program._operations import Kind, Operation
from cotan.program._program import Program
from cotan.program._tracing import from_function
from cotan.program._types import Dim, Spec, spec
from cotan.program._value import Value

f16, f32, f64 = _dtypes.float16, _dtypes.float32, _dtypes.float64
i32, i64, u32 = _dtypes.int32, _dtypes.int64, _dtypes.uint32

# The names that load on first use, under the module that defines them.
_LAZY = {
    "_batching": "vmap",
    "_cache": "CacheUpdate CompilerCache WorkLimitError",
    "_derivatives": "Linearization Pullback grad jvp linearize pullback value_and_grad",
    "_interpret": "Context Evaluate interpret",
    "_options": "CompileOptions",
    "_rewriting": "pick rewrite",
    "_rules": "Dual",
    "_running": "CpuExecutor run_cpu",
    "_session": "Descriptor Handle Session SessionError Status",
    "_shipping": "build",
    "_showing": "show to_dot",
    "_stages": "Artifact Compiled Lowered Prepared compile emit lower prepare",
    "_summaries": "Schedule",
    "_unroll": "unroll",
    "_wire": "dumps loads",
}
_HOMES = {name: f"cotan.program.{module}" for module, names in _LAZY.items() for name in names.split()}

__getattr__ = _lazy_attributes(__name__, ["random"], _HOMES)

__all__ = [
    "Builder",
    "Dim",
    "ErrorKind",
    "Kind",
    "Operation",
    "Program",
    "ProgramError",
    "Spec",
    "Value",
    "WireError",
    "WireKind",
    "define",
    "embedding",
    "f16",
    "f32",
    "f64",
    "from_function",
    "i32",
    "i64",
    "random",
    "sparse_cross_entropy",
    "sparse_cross_entropy_mean",
    "spec",
    "u32",
    *_HOMES,
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
