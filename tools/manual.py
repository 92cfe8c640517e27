"""MkDocs hooks that add the API reference and the example programs to the manual.

The reference comes from the imported modules rather than from their source, because many public functions are made by
other functions, and many names load lazily.
"""

import enum
import functools
import importlib
import inspect
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, get_origin

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(path.relative_to(ROOT) for path in (ROOT / "examples").rglob("*") if path.suffix in (".py", ".c"))


@functools.cache
def public_modules() -> dict[str, ModuleType]:
    """The modules that have an `__all__`, and no underscore at the start of any part of their name."""
    paths = [path.relative_to(ROOT).with_suffix("") for path in (ROOT / "cotan").rglob("*.py")]
    names = sorted(".".join(path.parts).removesuffix(".__init__") for path in paths)
    importlib.import_module("cotan.compat").install()  # the quantised layers import Flax
    modules = {name: importlib.import_module(name) for name in names if "._" not in name}
    return {name: module for name, module in modules.items() if hasattr(module, "__all__")}


class _Shown(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return value
    if callable(value) and hasattr(value, "__name__"):
        return _Shown(value.__name__)
    return _Shown("...") if " at 0x" in repr(value) else value


def _signature(function: Any, takes_self: bool = False) -> str:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a class whose constructor is written in C
        return ""
    bare = [x.replace(annotation=x.empty, default=_default(x.default)) for x in parameters]
    return str(inspect.Signature(bare[takes_self:]))


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "cotan"


def _docstring(value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    # Outside code, these would be read as HTML or as emphasis.
    return re.sub(r"`[^`]*`|^    .*|[<*]", lambda x: {"<": "&lt;", "*": r"\*"}.get(x[0], x[0]), text, flags=re.M)


@functools.cache
def _public_classes() -> set[type]:
    values = [getattr(module, name) for module in public_modules().values() for name in module.__all__]
    return set(filter(inspect.isclass, values))


def _members(cls: type) -> Iterator[str]:
    """The methods and properties of a class, less those that a public base class already shows."""
    if issubclass(cls, enum.Enum):
        yield "One of " + ", ".join(f"`{name}`" for name in cls.__members__) + "."
        return
    bases = [base for base in cls.__mro__[1:] if base in _public_classes() and _is_ours(base)]
    if bases:
        yield f"It has the members of `{bases[0].__name__}`."
    owners = [
        owner for owner in reversed(cls.__mro__) if _is_ours(owner) and not any(issubclass(x, owner) for x in bases)
    ]
    members = {name: x for owner in owners for name, x in vars(owner).items() if not name.startswith("_")}
    undescribed = []
    for name, member in sorted(members.items()):
        if inspect.isroutine(member) and callable(getattr(cls, name)):
            name += _signature(getattr(cls, name), takes_self=inspect.isfunction(member))
        elif not isinstance(member, property | functools.cached_property):
            continue
        if member.__doc__:
            yield f"- `.{name}`: " + _docstring(member).replace("\n", "\n    ")
        else:
            undescribed.append(f"`.{name}`")
    if undescribed:
        yield "- " + ", ".join(undescribed)


def _is_described(value: Any) -> bool:
    """Whether something is a function or a class of Cotan's own, rather than a constant, a primitive or an alias."""
    return callable(value) and (_is_ours(value) or isinstance(value, functools.partial)) and get_origin(value) is None


def _reference(module: ModuleType) -> Iterator[str]:
    yield f"# {module.__name__}"
    yield _docstring(module)
    others = []
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if not _is_described(value):
            has_page = inspect.ismodule(value) and value.__name__ in public_modules()
            others.append(f"[`{name}`]({value.__name__}.md)" if has_page else f"`{name}`")
            continue
        if not value.__doc__:
            logging.getLogger("mkdocs.hooks").warning("%s.%s has no docstring.", module.__name__, name)
        yield f"## `{name}`"
        yield f"```python\n{'class ' * inspect.isclass(value)}{name}{_signature(value)}\n```"
        yield _docstring(value)
        if inspect.isclass(value):
            yield from _members(value)
    if others:
        yield "## Other names"
        yield "Modules, constants, primitives, type aliases and NumPy's own objects: " + ", ".join(others) + "."


def on_config(config: Any) -> None:
    config.nav.append({"Examples": [{str(path.relative_to("examples")): f"{path}.md"} for path in EXAMPLES]})
    config.nav.append({"API": [{name.removeprefix("cotan."): f"api/{name}.md"} for name in public_modules()]})


def on_files(files: Files, config: Any) -> None:
    for name, module in public_modules().items():
        files.append(File.generated(config, f"api/{name}.md", content="\n\n".join(_reference(module))))
    for path in EXAMPLES:
        listing = f"# {path}\n\n````{path.suffix[1:]}\n{(ROOT / path).read_text(encoding='utf-8')}````"
        files.append(File.generated(config, f"{path}.md", content=listing))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point links at the examples' pages, which are inside the manual whereas their files are beside it."""
    return re.sub(r"\]\(\.\./((?:\.\./)*examples/[^)]+)\)", r"](\1.md)", markdown)
