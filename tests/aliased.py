"""Run a program in a new process, with `import jax` meaning Cotan."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def environment():
    return os.environ | {"PYTHONPATH": str(ROOT)}


def run_aliased(*args, check=True, cwd=None):
    command = [sys.executable, "-m", "cotan.compat", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), cwd=cwd)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
