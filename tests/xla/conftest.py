import pytest
from meshes import cpu_devices

import cotan
from cotan._core import devices


@pytest.fixture(autouse=True, scope="module")
def xla_devices():
    """Eight devices of PJRT's CPU client, which the tests of other folders do not see."""
    with cpu_devices(8):
        found = cotan.devices("xla_cpu")
    yield found
    devices.started.pop("xla_cpu")
    devices.reconsider_platforms()
