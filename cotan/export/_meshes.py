"""What an exported program says about meshes."""

from typing import Any

from cotan._core.jaxpr import ClosedJaxpr, all_equations
from cotan._core.sharding import NamedSharding, PartitionSpec

Specs = list[PartitionSpec | None]


def device_count(jaxpr: ClosedJaxpr) -> int:
    """The size of the largest mesh that a program's arguments or equations name."""
    values: list[Any] = [aval._sharding for aval in jaxpr.in_avals]
    values += [value for eqn in all_equations(jaxpr.jaxpr) for value in eqn.params.values()]
    meshes = [value.mesh if isinstance(value, NamedSharding) else value for value in values]
    return max([1, *(mesh.size for mesh in meshes if hasattr(mesh, "axis_names"))])


def boundary_shardings(jaxpr: ClosedJaxpr) -> tuple[Specs, Specs]:
    """The layouts that the types or the sharding constraints of a program give its inputs and its outputs."""
    constrained = {
        atom: eqn.params["sharding"]
        for eqn in jaxpr.eqns
        if isinstance(eqn.params.get("sharding"), NamedSharding)
        for atom in (*eqn.invars, *eqn.outvars)
    }
    inputs, outputs = (
        [getattr(constrained.get(atom, atom.aval._sharding), "spec", None) for atom in atoms]
        for atoms in (jaxpr.invars, jaxpr.outvars)
    )
    return inputs, outputs
