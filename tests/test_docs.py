"""The manual is true: its examples run, its links resolve, and its tables agree with the code."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import cotan.numpy as jnp
from cotan._core import config

ROOT = Path(__file__).parent.parent
PAGES = sorted(str(page.relative_to(ROOT)) for page in (ROOT / "docs").rglob("*.md"))
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
# These hold the state of a context, and are not for users to set.
CONTEXT_STATE = re.compile(r"cotan_(\w*mesh|checked_axes|ambiguity_allowed|serial_loops)|user_context_\d+")


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def rows(page):
    lines = [line for line in prose(page).splitlines() if line.startswith("| ")]
    return [[cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in lines]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in ["README.md", *PAGES] if blocks(page, "python")])
def test_examples_run_and_print_what_the_page_shows(page, tmp_path):
    code, script = "\n".join(blocks(page, "python")), tmp_path / "page.py"
    script.write_text(code, encoding="utf-8")
    launcher = [MPIEXEC, "-n", "2"] if "distributed.initialize()" in code else []
    if None in launcher:
        pytest.skip("needs the mpi extra")
    command = [*launcher, sys.executable, script]
    done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for output in blocks(page, "output"):
        assert re.search(".*".join(map(re.escape, output.split("..."))), done.stdout, re.DOTALL), done.stdout


def test_links_resolve():
    broken = []
    for page in ["README.md", *PAGES]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, path, anchor))
    assert broken == []


def test_the_readme_and_the_navigation_list_every_page():
    assert [page for page in PAGES if f"({page})" not in text_of("README.md")] == []
    assert [page for page in PAGES if f" {page.removeprefix('docs/')}\n" not in text_of("mkdocs.yml")] == []


def test_every_option_is_listed_with_its_default_and_choices():
    importlib.import_module("cotan.experimental.pallas")  # which has an option of its own
    options = {name: option for name, option in config.registry.items() if not CONTEXT_STATE.fullmatch(name)}
    listed = {row[0]: row[1:] for row in rows("docs/guides/options.md") if re.fullmatch(r"(jax|cotan)_\w+", row[0])}
    assert {name: row[0] for name, row in listed.items()} == {name: repr(x.default) for name, x in options.items()}
    for name, option in options.items():
        if option.default is not None:
            assert [choice for choice in option.choices or () if repr(choice) not in " ".join(listed[name])] == []


def test_every_environment_variable_is_listed():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "cotan").rglob("*.py")]
    pattern = r'(?:environ\W+(?:get\(|setdefault\()?|getenv\()"([A-Z_]+)"|"((?:XLA|COTAN|JAX)_[A-Z_]+)"'
    names = {"".join(groups) for source in sources for groups in re.findall(pattern, source)}
    assert {"CC", "XLA_CLIENT_MEM_FRACTION"} <= names
    page = text_of("docs/guides/options.md")
    assert [name for name in names if f"`{name}`" not in page and f"`{name.lower()}`" not in page] == []


def test_the_table_of_promotions():
    (_, *columns), *table = rows("docs/guides/promotion.md")
    for name, *results in table:
        assert [jnp.promote_types(name, other).name for other in columns] == results
