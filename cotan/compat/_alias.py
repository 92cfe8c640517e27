"""The import hook that answers for `jax` and all its submodules."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from cotan.compat._names import EXTRAS, WHOLE_MODULES

_CHILD_PATH = os.path.join(os.path.dirname(__file__), "_path")


def _sources(name: str) -> tuple[str, ...] | None:
    """The Cotan modules whose every name a `jax` module has, or None if there is no such `jax` module."""
    if name in WHOLE_MODULES:
        return WHOLE_MODULES[name]
    parent = name.rpartition(".")[0]
    twin = "cotan" + name.removeprefix("jax")
    if "._" not in name and name != "jax.compat" and (not parent or _sources(parent)):
        if twin in sys.modules or (_is_package(twin.rpartition(".")[0]) and importlib.util.find_spec(twin)):
            return (twin,)
    return () if any(f"{known}.".startswith(f"{name}.") for known in (*EXTRAS, *WHOLE_MODULES)) else None


def _is_package(name: str) -> bool:
    return hasattr(importlib.import_module(name), "__path__")


def _forward(module: ModuleType, sources: list[ModuleType]) -> None:
    """Make `module` fetch each name on first use. A library that patches it then changes nothing inside Cotan."""
    extras = {name: home for home, names in EXTRAS.get(module.__name__, {}).items() for name in names.split()}

    def fetch(name: str) -> Any:
        if name in extras:
            return getattr(importlib.import_module(extras[name]), name)
        submodule = f"{module.__name__}.{name}"
        for source in sources:
            if not hasattr(source, name):
                continue
            value = getattr(source, name)
            if not (isinstance(value, ModuleType) and value.__name__ == f"{source.__name__}.{name}"):
                return value
        if name.isidentifier() and not name.startswith("__") and _sources(submodule) is not None:
            return importlib.import_module(submodule)
        raise AttributeError(f"module {module.__name__!r} (which is Cotan) has no attribute {name!r}", name=name)

    def __getattr__(name: str) -> Any:
        value = fetch(name)
        setattr(module, name, value)
        return value

    def __dir__() -> list[str]:
        public = [name for source in sources for name in dir(source) if not name.startswith("_")]
        return sorted({*vars(module), *extras, *public})

    vars(module).update(__getattr__=__getattr__, __dir__=__dir__, __doc__=sources[0].__doc__ if sources else None)


class _Finder:
    """Finds and loads every `jax` module, so that no part of an installed JAX ever runs."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "jax" or _sources(name) is None:
            return None  # a forwarder's `__path__` is empty, so no other finder has anywhere to look
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _forward(module, [importlib.import_module(source) for source in _sources(module.__name__) or ()])


_finder = _Finder()


def install() -> None:
    """Make `import jax` give Cotan from now on, here and in child processes. Call it before anything imports JAX."""
    loaded = sys.modules.get("jax")
    if loaded is not None and getattr(loaded, "__loader__", None) is not _finder:
        raise RuntimeError(
            "The real JAX is already imported, so `import jax` cannot become Cotan. Restart the process or the "
            "notebook's kernel and call cotan.compat.install() first, or run `python -m cotan.compat script.py`."
        )
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_CHILD_PATH, *inherited]))
    # `multiprocessing` gives its children this list in place of PYTHONPATH. The script's folder stays first.
    if _CHILD_PATH not in sys.path:
        sys.path.insert(1, _CHILD_PATH)
