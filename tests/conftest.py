import os
import tempfile

# Tests neither read nor fill the user's cache, and the oracle compiles faster without its optimisations.
_cache = tempfile.TemporaryDirectory(prefix="cotan-tests-")
os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Where there is a GPU, only the tests that ask for it use it.
os.environ.setdefault("JAX_PLATFORM_NAME", "cpu")
