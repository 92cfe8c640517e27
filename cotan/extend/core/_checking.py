"""The type checker for jaxprs."""

from typing import Any

from cotan._core.avals import same_type
from cotan._core.errors import JaxprTypeError
from cotan._core.jaxpr import DropVar, Jaxpr, Literal, jaxprs_in_params


def check_jaxpr(jaxpr: Jaxpr) -> None:
    """Raise `JaxprTypeError` unless each variable is defined once, before use, with the type that its rule gives."""
    defined: set[Any] = set()

    def define(variables: Any, where: Any) -> None:
        for var in variables:
            if var in defined and not isinstance(var, DropVar):
                raise JaxprTypeError(f"Variable {var} already bound, in {where}")
            defined.add(var)

    def use(atoms: Any, where: Any) -> None:
        for atom in atoms:
            if type(atom) is not Literal and atom not in defined:
                raise JaxprTypeError(f"Variable {atom} not defined, in {where}")

    define([*jaxpr.constvars, *jaxpr.invars], "the inputs")
    for eqn in jaxpr.eqns:
        use(eqn.invars, eqn)
        try:
            out = eqn.primitive.infer([atom.aval for atom in eqn.invars], eqn.params)[0]
        except (TypeError, ValueError) as error:
            raise JaxprTypeError(f"{error}\nin {eqn}") from error
        computed = list(out) if eqn.primitive.multiple_results else [out]
        declared = [var.aval for var in eqn.outvars]
        if len(computed) != len(declared) or not all(map(same_type, computed, declared)):
            raise JaxprTypeError(
                f"The types {computed} are inconsistent with the variables' types {declared}, in {eqn}"
            )
        define(eqn.outvars, eqn)
        for inner in jaxprs_in_params(eqn.params):
            check_jaxpr(inner)
    use(jaxpr.outvars, "the outputs")
