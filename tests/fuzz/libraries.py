"""Programs are written for Cotan. They run on another library when their modules' global names are rebound."""

import contextlib
import functools
import importlib
import sys

import random_programs

import cotan

_MODULES = "random_programs", "fuzz.operations", "fuzz.probes", "fuzz.any_size", "fuzz.cases"


@contextlib.contextmanager
def rebound(names, *scopes):
    """Give new values to global names, in the modules that make programs and in any more `scopes`."""
    with contextlib.ExitStack() as stack:
        for scope in *scopes, *(vars(sys.modules[name]) for name in _MODULES if name in sys.modules):
            stack.callback(scope.update, {name: scope[name] for name in names if name in scope})
            scope.update({name: value for name, value in names.items() if name in scope})
        yield


def _overridden(module, **members):
    return type("Overridden", (), {"__getattr__": lambda _, name: members.get(name) or getattr(module, name)})()


def _on_one_device(library, **members):
    """The names for a library in which meshes do nothing, and `shard_map` is `vmap` over blocks."""

    def shard_map(function, *, mesh, in_specs, out_specs, check_vma):
        ((axis, name),) = [(n, name) for n, name in enumerate(in_specs) if name]

        def mapped(x):
            blocks = library.numpy.stack(library.numpy.split(x, mesh.shape[name], axis))
            return library.numpy.concatenate(list(library.vmap(function, axis_name=name)(blocks)), len(out_specs) - 1)

        return mapped

    stay = lambda x, where, **options: x
    return {
        "cotan": _overridden(library, shard_map=shard_map, device_put=stay, **members),
        "lax": _overridden(library.lax, with_sharding_constraint=stay, pcast=stay),
        "jnp": library.numpy,
    }


def _vmap_as_loop(function, in_axes=0, axis_name=None):
    def looped(*args):
        axes = in_axes if isinstance(in_axes, list | tuple) else [in_axes] * len(args)
        (size,) = {x.shape[axis] for x, axis in zip(args, axes) if axis is not None}
        if axis_name or not size:
            return cotan.vmap(function, in_axes, axis_name=axis_name)(*args)
        take = functools.partial(cotan.lax.index_in_dim, keepdims=False)
        rows = [[x if axis is None else take(x, n, axis) for x, axis in zip(args, axes)] for n in range(size)]
        return cotan.tree.map(lambda *xs: cotan.numpy.stack(xs), *[function(*row) for row in rows])

    return looped


def one_device():
    return _on_one_device(cotan)


def untransformed():
    """Cotan on one device, with a Python loop for `vmap`, and nothing for `jit` and `checkpoint`."""
    unchanged = lambda function, **options: function
    return _on_one_device(cotan, vmap=_vmap_as_loop, jit=unchanged, checkpoint=unchanged)


def real_jax():
    for module in "jax.scipy.special", "jax.scipy.linalg", "jax.experimental.checkify", "jax.ad_checkpoint":
        importlib.import_module(module)
    jax, small = sys.modules["jax"], random_programs.small

    def without_division(x):
        """XLA divides by a constant by multiplying with its reciprocal, which `small` would not survive."""
        if random_programs.kind(x) != "f":
            return small(x)
        return (x.astype("float64" if x.dtype == "float64" else "float32") % 7 - 3).astype(x.dtype)

    return _on_one_device(jax) | {"small": without_division}
