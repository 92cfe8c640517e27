"""A GPU for tests: `with simulated_gpu.gpus() as devices:` makes it the default device.

The real runtime and the real `cuda-bindings` run on a simulated driver (`driver.py`) and simulated libraries
(`libraries.py`, `cudnn.py`), and the kernels' PTX runs on `simulator.py`. With COTAN_TEST_GPU=1, as under
`make test-gpu`, the same tests get the machine's own GPUs.
"""

import contextlib
import os
from unittest import mock

import pytest

import cotan
from cotan._core import devices

IS_REAL = os.environ.get("COTAN_TEST_GPU") == "1"
only_simulated = pytest.mark.skipif(IS_REAL, reason="it needs the simulator, or no GPU")


@contextlib.contextmanager
def computer(**hardware):
    """A simulated machine that Cotan has not yet looked at. Any misuse of its driver or libraries fails the test."""
    pytest.importorskip("cuda.bindings")
    from cotan._backends.cuda.runtime.libraries import binding
    from cotan._backends.cuda.runtime.libraries import cudnn as our_cudnn
    from simulated_gpu import cudnn, driver, libraries

    with (
        driver.installed(**hardware) as found,
        mock.patch.object(binding, "load", libraries.load),
        mock.patch.object(our_cudnn, "frontend", lambda: cudnn),
        _started_afresh(),
    ):
        yield found


@contextlib.contextmanager
def _started_afresh():
    outer = devices.started.pop("cuda", None)
    try:
        yield
    finally:
        devices.started.pop("cuda", None)
        devices.started.update({"cuda": outer} if outer else {})
        devices.reconsider_platforms()


@contextlib.contextmanager
def gpus(count=1, **hardware):
    """A context in which the first of `count` GPUs is the default device. It gives the list of them.

    Real GPUs are started only once, since each pool reserves twice the GPU's memory in addresses.
    """
    if IS_REAL:
        cotan.devices("gpu")  # or else a machine without one would pass the tests on its CPU
    with contextlib.nullcontext() if IS_REAL else computer(count=count, **hardware), devices.platforms("cuda,cpu"):
        if cotan.device_count("gpu") < count:
            pytest.skip(f"it needs {count} GPUs")
        yield cotan.devices()[:count]
