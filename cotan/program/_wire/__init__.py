"""The wire format, which `docs/inside/wire-format.md` specifies."""

import itertools
from collections.abc import Sequence
from typing import Any

from cotan._core.jaxpr import ClosedJaxpr, Jaxpr
from cotan.program._builder import Builder
from cotan.program._errors import WireError, WireKind
from cotan.program._primitives import attachment_p, label_p
from cotan.program._tracing import add_jaxpr
from cotan.program._types import as_spec
from cotan.program._wire.reader import loads
from cotan.program._wire.writer import dumps, fingerprint

__all__ = ["decode", "dumps", "encode", "fingerprint", "loads"]


def encode(
    jaxprs: Sequence[ClosedJaxpr],
    metadata: Any,
    name: str = "program",
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
) -> bytes:
    """The first jaxpr as a stored program, with the others and some plain data attached.

    The names of inputs and outputs are only for people, who meet them in `cotan show` and in a C header.
    """
    builder, main = Builder(name), jaxprs[0]
    inputs = itertools.zip_longest(input_names, main.in_avals, fillvalue="arg")
    args = [builder.input(builder._free_name(stem), as_spec(aval)) for stem, aval in inputs]
    results = itertools.zip_longest(add_jaxpr(builder, main, args, flatten=False), output_names)
    outputs = [builder.bind(label_p, x, name=label) if label else x for x, label in results]
    builder.bind(attachment_p, jaxprs=tuple(jaxprs[1:]), metadata=metadata)
    return dumps(builder.finish(outputs))


def _unlabelled(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr without the labels at its end."""
    end = len(jaxpr.eqns)
    while end and jaxpr.eqns[end - 1].primitive is label_p:
        end -= 1
    sources: dict[Any, Any] = {}
    for eqn in jaxpr.eqns[end:]:
        sources[eqn.outvars[0]] = sources.get(eqn.invars[0], eqn.invars[0])
    return jaxpr.replace(eqns=jaxpr.eqns[:end], outvars=[sources.get(x, x) for x in jaxpr.outvars])


def decode(data: bytes | bytearray | memoryview) -> tuple[list[ClosedJaxpr], Any]:
    """The jaxprs and the plain data that `encode` was given."""
    closed = loads(data).jaxpr
    if not closed.eqns or closed.eqns[-1].primitive is not attachment_p:
        raise WireError(WireKind.InvalidArtifact, "This program was not exported. Read it with cotan.program.loads.")
    *eqns, attachment = closed.eqns
    main = closed.replace(jaxpr=_unlabelled(closed.jaxpr.replace(eqns=eqns)))
    return [main, *attachment.params["jaxprs"]], attachment.params["metadata"]
