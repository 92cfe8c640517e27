"""Calling NVIDIA's libraries, and asking for such a call from a jaxpr."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cuda import pathfinder

from cotan._backends.cuda import plan
from cotan._backends.cuda.expansions import unfilled
from cotan._backends.cuda.runtime.card import Card
from cotan._core.errors import JaxRuntimeError
from cotan._core.source import with_user_line
from cotan.lax._opaque import foreign_call_p

# A prototype has a letter for each parameter. Every function gives a status, which is 0 for success.
C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64, "z": ctypes.c_size_t, "c": ctypes.c_byte}
DATA_TYPES = {
    "int8": ("CUDA_R_8I", 3),
    "int32": ("CUDA_R_32I", 10),
    "bfloat16": ("CUDA_R_16BF", 14),
    "float16": ("CUDA_R_16F", 2),
    "float32": ("CUDA_R_32F", 0),
    "float64": ("CUDA_R_64F", 1),
    "complex64": ("CUDA_C_32F", 4),
    "complex128": ("CUDA_C_64F", 5),
}


class Call(NamedTuple):
    """A routine that is ready. `run(pointers, workspace, stream)` queues it."""

    run: Callable[[list[int], int, int], None]
    workspace: int = 0  # bytes
    capturable: bool = True  # whether it can be part of a CUDA graph


def missing(library: str, error: Exception) -> RuntimeError:
    return RuntimeError(f"NVIDIA's library {library} could not be loaded. Run `pip install 'cotan[cuda]'`.\n{error}")


def load(name: str) -> Any:
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise missing(name, error) from None


class Library:
    """A shared library, loaded at its first call. Its attributes are its functions, which raise if they fail."""

    def __init__(self, name: str, prototypes: dict[str, str], out_of_memory: int | None = None) -> None:
        self.name, self.prototypes, self.out_of_memory = name, prototypes, out_of_memory

    @functools.cached_property
    def _loaded(self) -> Any:
        return load(self.name)

    def __getattr__(self, name: str) -> Any:
        if name not in self.prototypes:
            raise AttributeError(name)
        function = getattr(self._loaded, name)
        function.argtypes = [C_TYPES[letter] for letter in self.prototypes[name]]
        function.errcheck = lambda status, *call: self._check(name, status)
        setattr(self, name, function)
        return function

    def _check(self, function: str, status: int) -> None:
        if status == self.out_of_memory:
            message = f"RESOURCE_EXHAUSTED: Out of memory in {function}, which allocates outside Cotan's pool."
            raise JaxRuntimeError(with_user_line(f"{message} Leave room with XLA_PYTHON_CLIENT_MEM_FRACTION."))
        if status:
            raise JaxRuntimeError(with_user_line(f"INTERNAL: {function} failed with status {status}."))


def created(function: Callable[..., Any], *args: Any) -> int:
    """The handle that a function writes to its first parameter."""
    handle = ctypes.c_void_p()
    function(ctypes.byref(handle), *args)
    return handle.value or 0


def handle_for(card: Card, key: Any, make: Callable[[], Any]) -> Any:
    """A library's handle for one GPU, which lasts as long as the process."""
    if key not in card.handles:
        card.handles[key] = make()
    return card.handles[key]


def routine(name: str, options: tuple[Any, ...], inputs: Sequence[Any], *outputs: tuple[Any, Any]) -> list[Any]:
    """Call a routine that reads `inputs` and then fills arrays of the shapes and dtypes in `outputs`."""
    blanks = [unfilled(shape, dtype) for shape, dtype in outputs]
    written = tuple(range(len(inputs), len(inputs) + len(outputs)))
    return foreign_call_p.bind(*inputs, *blanks, function=plan.Routine(name, options), written=written)
