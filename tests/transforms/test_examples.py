import runpy
from pathlib import Path

import pytest

# The examples that import jax are tested under the alias, in tests/compat.
EXAMPLES = [
    path for path in sorted((Path(__file__).parents[2] / "examples").glob("*.py")) if "import cotan" in path.read_text()
]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_runs_and_its_own_checks_pass(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
