"""Serving every size of a symbolic program with one compilation."""

import logging

from cotan._backends import dispatch
from cotan._backends.cpu.executable import Executable
from cotan._compiler.sizes import NeedsConstant
from cotan._core.config import settings
from cotan._core.errors import InconclusiveDimensionOperation
from cotan._core.jaxpr import ClosedJaxpr


def _compiled(symbolic: ClosedJaxpr, donated: tuple[int, ...], name: str) -> Executable | None:
    refusal = (_compiled, settings.key)
    if refusal not in symbolic.memo:
        try:
            return dispatch.executable_for(symbolic, donated, name)
        except (NeedsConstant, InconclusiveDimensionOperation, TypeError) as error:
            symbolic.memo[refusal] = True
            if settings.jax_log_compiles:
                logging.getLogger("cotan").warning("%s is compiled again for each size, because: %s", name, error)
    return None


def shared_executable(jaxpr: ClosedJaxpr, donated: tuple[int, ...]) -> Executable | None:
    """For a jaxpr of one `sized_call`, the code that all sizes share; or None if these sizes need their own."""
    (eqn,) = jaxpr.eqns
    if list(eqn.invars) != jaxpr.invars or list(eqn.outvars) != jaxpr.outvars:
        return None
    symbolic, sizes = eqn.params["jaxpr"], dict(eqn.params["sizes"])
    executable = _compiled(symbolic, donated, eqn.params["name"])
    return executable and executable.for_sizes(sizes)
