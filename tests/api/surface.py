"""Print every public name, with its parameters, and every option and flag. At each release, run:

python tests/api/surface.py > tests/api/released.txt

A line is `holder: names | parameters`, with the names that have the same parameters together.
"""

import argparse
import collections
import enum
import importlib
import inspect
import re
from pathlib import Path

import cotan
import cotan.compat
from cotan import _cli


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "cotan"


def parameters(function):
    def token(x):
        stars = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind)
        name = stars or {x.POSITIONAL_ONLY: "_", x.KEYWORD_ONLY: "." + x.name}.get(x.kind, x.name)
        is_plain = type(x.default) in (type(None), bool, int, float, str)
        return name if x.default is x.empty else f"{name}={x.default!r}".replace(" ", "") if is_plain else f"{name}=?"

    if not callable(function) or isinstance(function, enum.Enum) or not is_ours(getattr(function, "func", function)):
        return ""
    listed = inspect.signature(function).parameters.values()
    return " ".join(token(x) for x in listed if x.name[0] != "_" and x.name != "self")


def members(cls):
    """What a class has from Cotan, since what it inherits from Python changes with Python."""
    if issubclass(cls, enum.Enum):
        return dict.fromkeys(cls.__members__, "")
    names = {name for owner in cls.__mro__ if is_ours(owner) for name in vars(owner)}
    found = {name: parameters(getattr(cls, name, None)) for name in names if name[0] != "_" or name == "__call__"}
    return found | ({"()": parameters(cls)} if "_fields" in names or is_ours(cls.__init__) else {})


def holders():
    cotan.compat.install()  # the quantised layers import Flax
    root = Path(cotan.__file__).parent
    paths = [".".join(path.relative_to(root.parent).with_suffix("").parts) for path in root.rglob("*.py")]
    for path in sorted(path.removesuffix(".__init__") for path in paths):
        module = None if "._" in path else importlib.import_module(path)
        values = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
        yield path, {name: "" if inspect.isclass(x) else parameters(x) for name, x in values.items()}
        yield from ((f"{path}.{name}", members(x)) for name, x in values.items() if inspect.isclass(x) and is_ours(x))
    page = (root.parent / "docs/guides/options.md").read_text(encoding="utf-8")
    yield "options", {name: "" for name in cotan.config.values if re.search(rf"^\| `{name}`", page, re.M)}
    (commands,) = [x for x in _cli._parser()._actions if isinstance(x, argparse._SubParsersAction)]
    for name, parser in {"": _cli._parser(), **commands.choices}.items():
        yield f"$ cotan {name}".strip(), {flag: "" for x in parser._actions for flag in x.option_strings or [x.dest]}


if __name__ == "__main__":
    for holder, entries in holders():
        groups = collections.defaultdict(list)
        for name, signature in sorted(entries.items()):
            groups[signature].append(name)
        for signature, names in groups.items():
            print(f"{holder}: {' '.join(names)} | {signature}".rstrip(" |"))
