"""Forked children, and processes that share the disk cache."""

import os
import subprocess
import sys

import pytest
from processes import PRELUDE, python

FORKING = """
import multiprocessing, threading
shared = jax.jit(lambda x: jax.nn.softmax(x @ x).sum())

def work(n):
    x = jnp.ones((200, 200))
    return round(float(shared(x))) + int(jax.jit(lambda x: (x * n).max())(x)) + int(jax.grad(jnp.square)(1.0))

def keep_busy():
    for n in range(10**9):
        work(n)

work(0)
threading.Thread(target=keep_busy, daemon=True).start()
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    print(pool.map_async(work, range(1000, 1012), 1).get(200) == list(range(1202, 1214)), flush=True)
os._exit(0)
"""
COMPILING = "print([int(jax.jit(lambda x: (x + n).sum())(jnp.zeros(100))) for n in range(12)])"
SUMS = str(list(range(0, 1200, 100)))


def test_children_compute_although_their_parent_was_compiling_when_it_forked():
    assert python(FORKING) == "True"


def test_processes_fill_one_cache_at_once(tmp_path):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", PRELUDE + COMPILING]
    running = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [process.communicate()[0].strip() for process in running] == [SUMS] * 3
    nothing_compiles = "from cotan._backends.cpu import linker; linker.compile_texts = None\n"
    assert python(nothing_compiles + COMPILING, JAX_COMPILATION_CACHE_DIR=str(tmp_path)) == SUMS


@pytest.mark.parametrize("signal_action, survives", [("SIG_DFL", False), ("SIG_IGN", True)], ids=["killed", "full"])
def test_a_write_that_is_cut_short_loses_nothing(tmp_path, signal_action, survives):
    # A write past the limit kills the process or, if the signal is ignored, fails as it would on a full disk.
    limited = f"""
import resource, signal
signal.signal(signal.SIGXFSZ, signal.{signal_action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
"""
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", PRELUDE + limited + COMPILING]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.stdout.strip() == (SUMS if survives else "")
    assert [path.stat().st_size for path in tmp_path.iterdir()] == ([] if survives else [500])
    assert python(COMPILING, **environment) == SUMS
