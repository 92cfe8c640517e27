import runpy
from pathlib import Path

import pytest

# The examples that import jax are tested under the alias, in tests/compat.
EXAMPLES = [
    path for path in sorted((Path(__file__).parents[2] / "examples").glob("*.py")) if "import cotan" in path.read_text()
]
ARGUMENTS = {"parallel_gpt": ["single", "--devices", "1", "--steps", "2"]}  # its other modes are in tests/parallel


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_runs_and_its_own_checks_pass(path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path), *ARGUMENTS.get(path.stem, ())])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
