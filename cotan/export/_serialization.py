"""An `Exported` as bytes: a stored program, followed by its derivatives, with the calling convention as metadata."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from cotan._core.avals import same_type
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.source import with_user_line
from cotan._core.symbolic.specializing import without_sized_calls
from cotan._core.tree import leaf_paths
from cotan.export._exported import VERSION, DisabledSafetyCheck, Exported, check_sizes
from cotan.export._trees import load_tree, store_tree


def serialize(exported: Exported, vjp_order: int) -> bytes:
    from cotan.program._wire import encode  # symbolic shapes alone have no need of it

    if operator.index(vjp_order) < 0:
        raise ValueError(with_user_line(f"vjp_order must not be negative, got {vjp_order}."))
    metadata = {
        "export": VERSION,
        "name": exported.fun_name,
        "in_tree": store_tree(exported.in_tree),
        "out_tree": store_tree(exported.out_tree),
        "platforms": list(exported.platforms),
        "disabled_checks": [check.name for check in exported.disabled_safety_checks],
    }
    orders = [exported]
    for _ in range(vjp_order):
        orders.append(orders[-1].vjp())
    jaxprs = [without_sized_calls(order._jaxpr) for order in orders]
    return encode(jaxprs, metadata, exported.fun_name, exported._names, leaf_paths(exported.out_tree))


def _texts(values: Any) -> tuple[str, ...]:
    if not isinstance(values, (list, tuple)) or not all(type(value) is str for value in values):
        raise TypeError("a name is not text")
    return tuple(values)


def _with_derivatives(exported: Exported, derivatives: Sequence[ClosedJaxpr]) -> Exported:
    orders = [exported]
    for jaxpr in derivatives:
        for expected, found in zip(orders[-1]._vjp_avals(), (jaxpr.in_avals, jaxpr.out_avals)):
            if len(expected) != len(found) or not all(map(same_type, expected, found)):
                raise TypeError("a derivative does not have the types of its function")
        orders.append(orders[-1]._with_vjp_program(jaxpr))
    derivative = None
    for order in reversed(orders):
        check_sizes(order._jaxpr, order.fun_name)
        derivative = dataclasses.replace(order, _stored_vjp=derivative)
    return derivative or exported


def _exported(jaxprs: Sequence[ClosedJaxpr], metadata: Any) -> Exported:
    if not isinstance(metadata, dict) or "export" not in metadata:
        raise ValueError("it is a program that `export` did not write; read it with cotan.program.loads")
    jaxpr, (name,) = jaxprs[0], _texts([metadata["name"]])
    in_tree = load_tree(metadata["in_tree"], len(jaxpr.invars))
    if [part.nodes[0] and part.nodes[0][0] for part in (in_tree, *in_tree.children())] != [tuple, tuple, dict]:
        raise ValueError("its arguments are not a tuple and a dictionary")
    out_tree = load_tree(metadata["out_tree"], len(jaxpr.outvars))
    checks = tuple(map(DisabledSafetyCheck, _texts(metadata["disabled_checks"])))
    exported = Exported(name, in_tree, out_tree, _texts(metadata["platforms"]), checks, jaxpr, _loaded=True)
    return _with_derivatives(exported, jaxprs[1:])


def deserialize(blob: bytes | bytearray) -> Exported:
    """The function that `Exported.serialize` wrote. Nothing in the bytes is run, and bad ones give a `WireError`."""
    from cotan.program._errors import WireError, WireKind
    from cotan.program._wire import decode

    jaxprs, metadata = decode(blob)
    version = metadata.get("export", VERSION) if isinstance(metadata, dict) else VERSION
    if type(version) is not int or version != VERSION:
        message = f"This exported function has version {version!r:.20}, but this Cotan reads only {VERSION}."
        raise WireError(WireKind.UnsupportedVersion, f"{message} Upgrade Cotan.")
    try:
        return _exported(jaxprs, metadata)
    except (LookupError, TypeError, ValueError) as error:
        raise WireError(WireKind.InvalidArtifact, f"Cannot load an exported function: {error}") from error
