"""Jaxprs as text."""

import string
from typing import Any

import numpy as np

from cotan._core.jaxpr import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Literal


class _Printer:
    def __init__(self, source_info: bool) -> None:
        self.names: dict[Any, str] = {}
        self.source_info = source_info

    def atom(self, atom: Any) -> str:
        if isinstance(atom, Literal):
            return f"{atom.val}:{atom.aval.str_short(short_dtypes=True)}"
        if isinstance(atom, DropVar):
            return "_"
        if atom not in self.names:
            number, name = len(self.names), ""
            while number or not name:
                number, letter = divmod(number, 26)
                name = string.ascii_lowercase[letter] + name
            self.names[atom] = name
        return self.names[atom]

    def binders(self, variables: Any) -> str:
        return " ".join(f"{self.atom(var)}:{var.aval.str_short(short_dtypes=True)}" for var in variables)

    def param(self, value: Any) -> str:
        if isinstance(value, (Jaxpr, ClosedJaxpr)):
            return self.jaxpr(value.jaxpr if isinstance(value, ClosedJaxpr) else value)
        if isinstance(value, tuple) and value and all(isinstance(x, (Jaxpr, ClosedJaxpr)) for x in value):
            return "(\n" + _indent("\n".join(map(self.param, value))) + "\n)"
        if isinstance(value, np.dtype):
            return value.name
        return getattr(value, "__name__", str(value)) if callable(value) else str(value)

    def equation(self, eqn: JaxprEqn) -> str:
        outputs = self.binders(eqn.outvars)
        params = [f"{name}={self.param(value)}" for name, value in sorted(eqn.params.items()) if value is not None]
        shown = " ".join(params)
        if "\n" in shown or len(shown) > 70:
            shown = "\n" + _indent("\n".join(params)) + "\n"
        words = [eqn.primitive.name + (f"[{shown}]" if params else ""), *map(self.atom, eqn.invars)]
        comment = f"  # {eqn.source_info}" if self.source_info and eqn.source_info else ""
        return (f"{outputs} = " if outputs else "") + " ".join(words) + comment

    def jaxpr(self, jaxpr: Jaxpr) -> str:
        head = f"{{ lambda {self.binders(jaxpr.constvars)}; {self.binders(jaxpr.invars)}. let"
        body = [self.equation(eqn) for eqn in jaxpr.eqns]
        outputs = ", ".join(map(self.atom, jaxpr.outvars)) + ("," if len(jaxpr.outvars) == 1 else "")
        if len(body) <= 1 and len(line := f"{head} {''.join(body)} in ({outputs}) }}") <= 80 and "\n" not in line:
            return line
        return "\n".join([head, *(_indent(_indent(line)) for line in body), f"  in ({outputs}) }}"])


def _indent(text: str) -> str:
    return "  " + text.replace("\n", "\n  ")


def format_jaxpr(jaxpr: Jaxpr, source_info: bool = False) -> str:
    return _Printer(source_info).jaxpr(jaxpr)


def format_equation(eqn: JaxprEqn) -> str:
    return _Printer(False).equation(eqn)
