"""Running Python in a process of its own."""

import os
import subprocess
import sys

PRELUDE = "import cotan as jax, cotan.numpy as jnp, numpy as np, os\n"


def python(source, *args, **environment):
    """What a program prints. It must succeed."""
    command = [sys.executable, "-c", PRELUDE + source, *map(str, args)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()
