"""What `import jax` finds in a child process, whose PYTHONPATH starts with this folder. It gives way to the alias."""

import importlib
import sys

from cotan.compat import install

del sys.modules["jax"]
install()
importlib.import_module("jax")
