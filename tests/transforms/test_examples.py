import subprocess
import sys
from pathlib import Path

import pytest

# The examples that import jax are tested under the alias, in tests/compat, and finetune.py in tests/toolkit.
EXAMPLES = [
    path
    for path in sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
    if "import cotan" in path.read_text() and path.stem != "finetune"
]
ARGUMENTS = {"parallel_gpt": ["single", "--devices", "1", "--steps", "2"]}  # its other modes are in tests/parallel


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_runs_and_its_own_checks_pass(path):
    done = subprocess.run([sys.executable, path, *ARGUMENTS.get(path.stem, ())], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout
