"""Meshes for tests. They use devices of their own, so that other tests still see one device."""

import contextlib

import numpy as np

import cotan
from cotan._core import devices
from cotan.sharding import AxisType, Mesh


@contextlib.contextmanager
def cpu_devices(count):
    previous = cotan.config.jax_num_cpu_devices
    try:
        cotan.config.update("jax_num_cpu_devices", count)
        devices._cpu_devices.cache_clear()
        yield
    finally:
        cotan.config.update("jax_num_cpu_devices", previous)
        devices._cpu_devices.cache_clear()


def mesh_of(kind=AxisType.Auto, **sizes):
    shape = tuple(sizes.values())
    with cpu_devices(int(np.prod(shape))):
        return Mesh(np.reshape(cotan.devices(), shape), tuple(sizes), (kind,) * len(shape))


def put(x, mesh, *spec):
    return cotan.device_put(x, cotan.NamedSharding(mesh, cotan.P(*spec)))


def random_sharding(rng, mesh, shape):
    entries, left = [[] for _ in shape], list(shape)
    for name, size in rng.sample(mesh.shape_tuple, len(mesh.axis_names)):
        fitting = [axis for axis, n in enumerate(left) if n % size == 0]
        if fitting and rng.random() < 0.85:
            axis = rng.choice(fitting)
            entries[axis].append(name)
            left[axis] //= size
    return cotan.NamedSharding(mesh, cotan.P(*entries))


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def collectives(function, *args):
    """The kind and operand type of each collective in a function's per-device program."""
    lines = cotan.jit(function).lower(*args).as_text().splitlines()
    return [" ".join(line.split()[1:3]) for line in lines[1:] if line.startswith("// ")]


def assert_trees_close(found, expected, tol=2e-5):
    for a, b in zip(cotan.tree.leaves(found), cotan.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tol, atol=tol)
