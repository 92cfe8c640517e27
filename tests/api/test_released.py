"""Every name, argument, default and flag in `released.txt` is still there."""

from pathlib import Path

import pytest
from aliased import run_aliased

HERE = Path(__file__).parent


def signatures(text):
    rows = [(line.partition(": ")[0], *line.partition(": ")[2].partition(" | ")[::2]) for line in text.splitlines()]
    return {f"{holder} {name}": given.split() for holder, names, given in rows for name in names.split()}


def serves(old, new):
    """Whether every old call still means the same. `_` is given only by position, and `.name` only by keyword."""
    before, after = ([x for x in tokens if x[0] != "." and x != "**"] for tokens in (old, new))
    added = [x for x in new if x not in old]
    return after[: len(before)] == before and set(old) <= set(new) and all("=" in x or "*" in x for x in added)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("a b=1 d=2 .c=0 .e=1 **", True),
        ("a .c=0", False),
        ("a b=2 .c=0", False),
        ("a d=2 b=1 .c=0", False),
        ("a b=1", False),
        ("a b=1 .c=0 .e", False),
    ],
)
def test_only_optional_additions_are_allowed(new, expected):
    assert serves("a b=1 .c=0".split(), new.split()) == expected


def test_nothing_that_was_released_has_gone():
    released = signatures((HERE / "released.txt").read_text(encoding="utf-8"))
    today = signatures(run_aliased(HERE / "surface.py").stdout)
    assert {"cotan jit", "cotan.program.Builder finish", "options jax_enable_x64", "$ cotan build -o"} <= set(released)
    assert [name for name in released if name not in today] == []
    assert {name: today[name] for name, old in released.items() if not serves(old, today[name])} == {}
