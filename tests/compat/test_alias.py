"""The alias itself. Each program runs in a process of its own, because this one has the real JAX."""

import pickle
import subprocess
import sys
import textwrap

import jax
import pytest
from aliased import environment, run_aliased

import cotan.compat

WITHOUT_JAX = """
import sys
class Absent:
    def find_spec(self, name, path, target=None):
        assert name not in ("jax", "jaxlib") and not (name.startswith("jax.") and path), f"{name} was looked for"
sys.meta_path.insert(1, Absent())
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="script.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


def test_a_script_runs_as_python_would_run_it(script):
    script("VALUE = 7", "neighbour.py")
    path = script("import sys, neighbour; print(__name__, sys.argv[1:], neighbour.VALUE); sys.exit(3)")
    result = run_aliased(path, "-m", "a b", check=False)
    assert (result.returncode, result.stdout) == (3, "__main__ ['-m', 'a b'] 7\n")


def test_a_module_runs_with_its_arguments(script, tmp_path):
    script("import sys, jax, cotan; print(__name__, sys.argv[1:], jax.Array is cotan.Array)", "tool.py")
    assert run_aliased("-m", "tool", "--flag", cwd=tmp_path).stdout == "__main__ ['--flag'] True\n"


@pytest.mark.parametrize(("args", "text"), [([], "usage"), (["-m"], "usage"), (["absent.py"], "no such file")])
def test_a_bad_command_line_is_explained(args, text):
    result = run_aliased(*args, check=False)
    assert result.returncode == 2 and text in result.stderr


def test_modules_forward_to_cotan_and_nothing_of_jax_is_looked_for(script):
    checks = """
        import importlib, pickle
        from unittest import mock
        import cotan, jax, jax.numpy as jnp
        from jax.scipy.special import *
        from jax.scipy.stats import norm

        assert jax.__version__ == jax.version.__version__ == "0.10.2" and jax.__version_info__ == (0, 10, 2)
        assert jnp is jax.numpy and jnp is not cotan.numpy and jnp.sin is cotan.numpy.sin and "sin" in dir(jnp)
        assert norm.__name__ == "jax.scipy.stats.norm" and erf is cotan.scipy.special.erf
        assert jax.interpreters.ad.primitive_jvps is cotan.interpreters.ad.primitive_jvps
        assert jax._src.ad_util.stop_gradient_p is cotan.lax.stop_gradient_p
        for name in ("jax.absent", "jax.numpy.absent", "jax._src.pjit", "jax._core", "jax.compat", "jax.tree.absent"):
            parent, _, child = name.rpartition(".")
            assert not hasattr(importlib.import_module(parent), child), name
            try:
                importlib.import_module(name)
            except ImportError:
                continue
            raise AssertionError(name)

        with mock.patch("jax.lax.stop_gradient", lambda x: x):
            assert jax.grad(jax.lax.stop_gradient)(1.0) == 1 and cotan.grad(cotan.lax.stop_gradient)(1.0) == 0
        assert jax.lax.stop_gradient is cotan.lax.stop_gradient

        x, key, tree = pickle.loads(pickle.dumps((jnp.arange(3), jax.random.key(1), jax.tree.structure({"a": 1}))))
        assert x.tolist() == [0, 1, 2] and key == jax.random.key(1) and tree.unflatten([2]) == {"a": 2}
    """
    run_aliased(script(WITHOUT_JAX + textwrap.dedent(checks)))


def test_child_processes_get_the_alias(script):
    path = script("""
        import multiprocessing, subprocess, sys
        import jax.numpy as jnp

        def double(x):
            return 2 * x, type(jnp.ones(1)).__module__

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                doubled, module = pool.apply(double, (jnp.arange(2),))
            print(doubled, module.split(".")[0], flush=True)
            child = "import sys, jax.numpy, cotan; print(jax.numpy.sin is cotan.numpy.sin, 'jaxlib' in sys.modules)"
            subprocess.run([sys.executable, "-c", child], check=True)
    """)
    assert run_aliased(path).stdout == "[0 2] cotan\nTrue False\n"


def test_install_is_opt_in_and_can_be_repeated():
    program = """
        import importlib.util, cotan.compat
        assert importlib.util.find_spec("jax").origin.endswith("__init__.py")
        cotan.compat.install()
        import jax
        cotan.compat.install()
        assert jax.grad is cotan.grad
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, env=environment())


def test_install_refuses_once_jax_is_imported():
    with pytest.raises(RuntimeError, match="already imported"):
        cotan.compat.install()
    assert jax.grad is not cotan.grad


def test_arrays_that_jax_pickled_load(script, tmp_path):
    (tmp_path / "saved").write_bytes(pickle.dumps([jax.numpy.arange(6).reshape(2, 3), jax.numpy.asarray(1.5)]))
    path = script("import pickle; print([(x.tolist(), x.weak_type) for x in pickle.load(open('saved', 'rb'))])")
    assert run_aliased(path, cwd=tmp_path).stdout == "[([[0, 1, 2], [3, 4, 5]], False), (1.5, True)]\n"


def test_private_names(script):
    path = script("""
        import jax, pytest
        from cotan.compat._names import EXTRAS, WHOLE_MODULES
        from jax._src import core, traceback_util, tree_util, xla_bridge
        from jax.experimental import hijax

        assert not xla_bridge._backends and jax.devices() and "cpu" in xla_bridge._backends
        for module in (*EXTRAS, *WHOLE_MODULES):
            __import__(module)
            for name in " ".join(EXTRAS.get(module, {}).values()).split():
                eval(f"{module}.{name}")

        class Node: pass
        jax.tree_util.register_static(Node)
        assert Node in tree_util._registry
        assert core.trace_state_clean() and not jax.jit(lambda: core.trace_state_clean())()
        (error,) = tree_util.prefix_errors({"a": 0, "b": [0]}, {"a": [1], "b": 1})
        assert "axes['b']" in str(error("axes"))

        frame = __import__("sys")._getframe()
        traceback_util._exclude_paths.append(__file__)
        traceback_util.register_exclusion(__file__)
        assert not traceback_util.include_frame(frame)
        traceback_util._exclude_paths.remove(__file__)
        assert traceback_util.include_frame(frame)

        heard = []
        jax.monitoring.register_scalar_listener(lambda *args, **labels: heard.append((args, labels)))
        jax.monitoring.record_scalar("size", 3, unit="m")
        assert heard == [(("size", 3), {"unit": "m"})]

        with pytest.raises(NotImplementedError, match="hijax"):
            hijax.HiPrimitive("new").bind(1.0)
    """)
    run_aliased(path)


def test_abseil_flags_set_options(script):
    path = script("import jax; jax.config.parse_flags_with_absl(); print(jax.numpy.ones(1).dtype)")
    assert run_aliased(path, "--jax_enable_x64", "--other").stdout == "float64\n"
