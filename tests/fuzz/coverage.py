"""Which primitives there are, and which of them a program uses."""

import contextlib
import gc
import importlib
import pkgutil
from unittest import mock

import cotan
from cotan._backends import any_size, dispatch
from cotan._compiler.translate.walker import Walker
from cotan._core.jaxpr import jaxprs_in_params
from cotan._core.primitive import Primitive

# Primitives that no program uses, with the reason.
LEFT_OUT = {
    "attachment": "computes nothing",
    "inspect_sharding": "computes nothing",
    "raise_if": "computes nothing; tests/control/test_nan_checks.py has the programs that raise",
    "custom_call": "has no meaning until a rewrite of a stored program replaces it",
    "ruled": "is made only by rules on stored programs, and stands for another primitive",
    "custom_lin": "exists only between the two halves of reverse mode",
    "no_derivative": "is the identity, and only marks where a derivative must be refused",
    **dict.fromkeys(("get", "swap"), "is replaced while tracing; programs do use Refs"),
    "ragged_all_to_all": "is replaced while batching; programs do call it under `vmap`",
    "relabel": "changes only the type of a ragged array",
    "rng_uniform": "gives other numbers each time",
    "unfilled": "is for GPUs only",
}


def all_primitives():
    """The names of Cotan's primitives. Call it in a process that has defined no others."""
    for module in pkgutil.walk_packages(cotan.__path__, "cotan."):
        if not module.name.startswith(("cotan.__main__", "cotan.compat", "cotan._backends", "cotan.toolkit")):
            importlib.import_module(module.name)
    return {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}


def _equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def names_in(jaxpr):
    """The primitives and the dtypes in a jaxpr."""
    names = set()
    for eqn in _equations(jaxpr):
        names.update([eqn.primitive.name], (str(getattr(var.aval, "dtype", "")) for var in eqn.outvars))
    return names


@contextlib.contextmanager
def recording():
    """Collects the primitives that the compiler meets, which include those of expansions."""
    names, translate, share = set(), Walker._equation, any_size.shared_executable

    def noted(walker, eqn, inputs):
        names.add(eqn.primitive.name)
        return translate(walker, eqn, inputs)

    def shared(jaxpr, donated):
        if executable := share(jaxpr, donated):
            names.add("sized_call")
        return executable

    with mock.patch.object(Walker, "_equation", noted), mock.patch.object(any_size, "shared_executable", shared):
        yield names


def reached(case):
    """The names of what a case would cover, found without generating code."""
    with recording() as names, cotan.enable_x64(case.base.x64):
        jaxpr = cotan.make_jaxpr(case.function)(*case.arguments)
        if not case.base.mesh:
            dispatch.lower(jaxpr)
    return names | names_in(jaxpr.jaxpr)


def differs_from_jax(jaxpr):
    """Whether a program does something for which docs/differences.md gives another answer than JAX's."""
    for eqn in _equations(jaxpr):
        name, aval = eqn.primitive.name, eqn.outvars[0].aval if eqn.outvars else None
        if name == "cumsum" and aval.kind == "f" and aval.dtype.itemsize < 4:
            return True
        given = [str(getattr(var.aval, "dtype", "")) for var in eqn.invars]
        if name in ("argmax", "argmin", "cummax", "cummin", "nextafter") and "float8_e8m0fnu" in given:
            return True  # JAX starts from zero or infinity, which are NaN in this type
        if name == "sqrt" and given[0].startswith(("float4", "float6")):
            return True  # these have no NaN, so the root of a negative number is a zero of either sign
        if name == "population_count" and given[0] == "int4":
            return True  # JAX counts the bits of a sign-extended byte
        if name == "select_and_gather_add" and any(map(any, eqn.params["padding"])):
            return True  # at a tie, JAX's forward mode may disagree with its reverse mode
        if name == "sort" and any(dtype.endswith(("fnuz", "int2")) for dtype in given):
            return True  # sorting 2-bit integers can crash JAX
    return False
