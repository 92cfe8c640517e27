import pytest
from meshes import cpu_devices


@pytest.fixture(autouse=True)
def eight_devices():
    with cpu_devices(8):
        yield
