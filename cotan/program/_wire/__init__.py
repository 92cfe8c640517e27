"""The wire format, which `docs/inside/wire-format.md` specifies."""

from collections.abc import Sequence
from typing import Any

from cotan._core.jaxpr import ClosedJaxpr
from cotan.program._builder import Builder
from cotan.program._primitives import attachment_p
from cotan.program._tracing import add_jaxpr
from cotan.program._types import as_spec
from cotan.program._wire.reader import loads
from cotan.program._wire.stream import invalid
from cotan.program._wire.writer import dumps, fingerprint

__all__ = ["decode", "dumps", "encode", "fingerprint", "loads"]


def encode(jaxprs: Sequence[ClosedJaxpr], metadata: Any, name: str = "program") -> bytes:
    """The first jaxpr as a stored program, with the others and some plain data attached."""
    builder, main = Builder(name), jaxprs[0]
    args = [builder.input(f"arg{position}", as_spec(aval)) for position, aval in enumerate(main.in_avals)]
    outputs = add_jaxpr(builder, main, args, flatten=False)
    builder.bind(attachment_p, jaxprs=tuple(jaxprs[1:]), metadata=metadata)
    return dumps(builder.finish(outputs))


def decode(data: bytes | bytearray | memoryview) -> tuple[list[ClosedJaxpr], Any]:
    """The jaxprs and the plain data that `encode` was given."""
    program = loads(data)
    eqns = program.jaxpr.eqns
    if not eqns or eqns[-1].primitive is not attachment_p:
        invalid("it was not exported, so read it with cotan.program.loads")
    main = program.jaxpr.replace(jaxpr=program.jaxpr.jaxpr.replace(eqns=eqns[:-1]))
    return [main, *eqns[-1].params["jaxprs"]], eqns[-1].params["metadata"]
