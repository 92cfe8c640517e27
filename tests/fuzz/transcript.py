"""Writing a case as a test. Its program runs once on stand-ins for the library, which write down what is done."""

import contextlib
import functools
import itertools
import operator
import re
import textwrap
import types

import numpy as np
import random_programs

import cotan
from cotan._core.avals import SymbolicSize
from cotan.sharding import Mesh, NamedSharding, PartitionSpec
from fuzz import checking, libraries, operations, probes

_IMPORTS = {
    "np": "import numpy as np",
    "rarities": "from fuzz import rarities",
    "Settings": "from fuzz.checking import Settings, check",
    "small_tangent": "from fuzz.operations import small_tangent",
    "small_cotangent": "from fuzz.operations import small_cotangent",
    "special_values": "from fuzz.probes import special_values",
    "mesh_of": "from meshes import mesh_of",
    "whole_numbers": "from random_programs import small, whole_numbers",
    "cotan": "import cotan",
    "jnp": "import cotan.numpy as jnp",
    "lax": "from cotan import lax",
    "PRIMITIVES": "from cotan.lax._formula import PRIMITIVES",
    "NamedSharding": "from cotan.sharding import NamedSharding",
    "P": "from cotan.sharding import PartitionSpec as P",
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "matmul": "@"}
_OPERATORS |= {"and": "&", "or": "|", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_DATA = (int, float, complex, str, np.dtype, np.generic)


class StandIn:
    """An object, and an expression for it."""

    def __init__(self, transcript, recorded, text):
        self.transcript, self.recorded, self.text = transcript, recorded, text

    def __getattr__(self, name):
        return self.transcript.note(f"{self.text}.{name}", lambda: getattr(self.recorded, name), lazy=True)

    def __getitem__(self, key):
        written = self.transcript.written(key, in_brackets=True)
        return self.transcript.note(f"{self.text}[{written}]", lambda: self.recorded[_real(key)], lazy=True)

    def __call__(self, *args, **kwargs):
        args = [self.transcript.defined(x) for x in args]
        texts = [*map(self.transcript.written, args), *(f"{k}={self.transcript.written(x)}" for k, x in kwargs.items())]
        call = lambda: self.recorded(*_real(args), **_real(kwargs))
        return self.transcript.note(f"{self.text}({', '.join(texts)})", call)

    def __neg__(self):
        return self.transcript.note(f"-{self.text}", lambda: -self.recorded)

    def __abs__(self):
        return self.transcript.note(f"abs({self.text})", lambda: abs(self.recorded))

    def _operator(self, name, reflected, other):
        pair = (other, self) if reflected else (self, other)
        text = f" {_OPERATORS[name]} ".join(map(self.transcript.written, pair))
        return self.transcript.note(text, lambda: getattr(operator, f"__{name}__")(*_real(pair)))

    __array_ufunc__ = None


for _name, _reflected in itertools.product(_OPERATORS, (False, True)):
    setattr(StandIn, f"__{'r' * _reflected}{_name}__", functools.partialmethod(StandIn._operator, _name, _reflected))


def _mapped(function, x):
    if type(x) is slice:
        return slice(*map(function, (x.start, x.stop, x.step)))
    if type(x) in (list, tuple):
        return type(x)(_mapped(function, item) for item in x)
    return {key: _mapped(function, item) for key, item in x.items()} if type(x) is dict else function(x)


_real = functools.partial(_mapped, lambda x: x.recorded if type(x) is StandIn else x)


def _is_data(x):
    return all(map(_is_data, x)) if type(x) in (list, tuple) else isinstance(x, _DATA)


class Transcript:
    """`lines` has (names, text) for a statement, and (names, header, lines) for a function."""

    def __init__(self):
        self.lines, self.numbers = [], itertools.count()
        self.variables = {}  # those in scope, by the identity of their objects

    @contextlib.contextmanager
    def _into(self, lines):
        outer, self.lines = self.lines, lines
        try:
            yield
        finally:
            self.lines = outer

    def named(self, x):
        """`x`, with a new variable for each array or other object in it."""
        if isinstance(x, list | tuple) and not (hasattr(x, "_fields") and _is_data(tuple(x))):
            return (list if type(x) is list else tuple)(map(self.named, x))
        if isinstance(x, _DATA):
            return x
        variable = self.variables[id(x)] = StandIn(self, x, f"v{next(self.numbers)}")
        return variable

    def note(self, text, compute, lazy=False):
        """Evaluate an expression, and write it down. What the library does meanwhile is not written."""
        lines = self.lines
        if lines is None:
            return compute()
        lines.append(([], text))  # it stays if it raises
        with self._into(None):
            result = compute()
        lines.pop()
        if _is_data(result):
            return result
        if isinstance(result, cotan.Array) and (same := self.variables.get(id(result))):
            return same  # the operation did nothing
        if lazy and not isinstance(result, cotan.Array | SymbolicSize | tuple):
            return StandIn(self, result, text)
        result = self.named(result)
        target = self.written(result, data="_")
        lines.append((re.findall(r"v\d+", target), f"{target} = {text}"))
        return result

    def defined(self, function):
        """For a Python function, a stand-in that writes the function's body when it is first called."""
        if type(function) is list:
            return [self.defined(item) for item in function]
        if not isinstance(function, types.FunctionType | types.MethodType | functools.partial) or self.lines is None:
            return function
        name, header, body = f"f{next(self.numbers)}", [], []
        self.lines.append(([name], header, body))

        def recording(*args):
            outer, self.variables = self.variables, dict(self.variables)
            lines, args = [] if header else body, self.named(args)
            if not header:
                header.append(f"def {name}({', '.join(f'a{n}' for n in range(len(args)))}):")
            unpacked = [([], f"{self.written(x, data='_')} = a{n}") for n, x in enumerate(args)]
            if lines is body and all(type(x) is StandIn for x in args):
                header[0], unpacked = f"def {name}({', '.join(x.text for x in args)}):", []
            lines += unpacked
            with self._into(lines):
                result = function(*args)
            lines.append(([], f"return {self.written(result)}"))
            self.variables = outer
            return _real(result)

        return StandIn(self, recording, name)

    def written(self, x, data=None, in_brackets=False):
        each = lambda items: ", ".join(self.written(item, data, in_brackets) for item in items)
        if type(x) is StandIn:
            return x.text
        if isinstance(x, PartitionSpec):
            return f"P({each(x)})"
        if isinstance(x, list):
            return f"[{each(x)}]"
        if isinstance(x, tuple):
            text = each(x) + "," * (len(x) == 1)
            return text if in_brackets and x else f"({text})"
        if data:
            return data
        if isinstance(x, dict):
            return "{" + ", ".join(f"{key!r}: {self.written(item)}" for key, item in x.items()) + "}"
        if isinstance(x, slice):
            return ":".join("" if n is None else self.written(n) for n in (x.start, x.stop, x.step)).removesuffix(":")
        if isinstance(x, np.ndarray | np.generic):
            return f"np.array({self.written(x.tolist())}, {x.dtype.name!r})"
        if isinstance(x, Mesh):
            return f"mesh_of(**{dict(x.shape)})"
        if isinstance(x, NamedSharding):
            return f"NamedSharding({each([x.mesh, x.spec])})"
        if isinstance(x, float) and not np.isfinite(x):
            return f"float('{x}')"
        return f"np.{x.__name__}" if isinstance(x, np.ufunc) else repr(x.name if isinstance(x, np.dtype) else x)


def _source(lines):
    """The text of some lines, without those whose variables nothing uses."""
    kept = []
    for names, text, *body in reversed(lines):
        if names and not re.search(rf"\b({'|'.join(names)})\b", "\n".join(kept)):
            continue
        if body:
            text = f"{text[0]}\n{textwrap.indent(_source(body[0]), '    ')}\n" if text else f"{names[0]} = None"
        kept.append(text)
    return "\n".join(reversed(kept))


def as_test(case, name, failure):
    """The source of a test module that fails as the case does."""
    transcript, settings = Transcript(), case.settings
    shared = {"cotan": cotan, "jnp": cotan.numpy, "lax": cotan.lax, "small": random_programs.small}
    shared |= {key: getattr(probes, key) for key in ("PRIMITIVES", "rarities", "special_values")}
    shared |= {key: getattr(operations, key) for key in ("small_tangent", "small_cotangent")}
    stand_ins = {key: StandIn(transcript, x, key) for key, x in shared.items()}
    program = transcript.defined(case.function)
    with checking.applied(settings), libraries.rebound(stand_ins), contextlib.suppress(Exception):
        settings.jit(program.recorded).trace(*case.arguments)
    args = ", ".join(f"whole_numbers({n}, {shape}, {dtype!r})" for n, (shape, dtype) in enumerate(case.types))
    changed = [f"{key}={x!r}" for key, x in settings._asdict().items() if x != settings._field_defaults[key]]
    transcript.lines.append(([], f"args = [{args}]\ncheck({program.text}, args, Settings({', '.join(changed)}))"))
    body = re.sub(rf"\b{program.text}\b", "program", _source(transcript.lines))
    imports = [line for key, line in _IMPORTS.items() if re.search(rf"\b{key}\b", body)]
    comment = textwrap.indent(failure.strip(), "# ", lambda line: True)
    return "\n".join([*imports, "", "", comment, f"def test_{name}():", textwrap.indent(body, "    "), ""])
