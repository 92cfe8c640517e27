"""The C header of a built program. What the user named reaches it only as an identifier or an escaped string."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cotan._backends.cpu.standalone import INVALID_ARGUMENT, OUT_OF_MEMORY
from cotan.program._program import Program
from cotan.program._types import Spec

_LONGEST_NAME = 64
_LONGEST_STRING = 1000  # bytes, which every C compiler accepts
_FLOATS = {"float32": "float", "float64": "double", "complex64": "float", "complex128": "double"}
_SIZE_FUNCTIONS = """
#ifndef COTAN_SIZE_FUNCTIONS
#define COTAN_SIZE_FUNCTIONS
static inline int64_t cotan_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t cotan_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t cotan_floordiv(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static inline int64_t cotan_mod(int64_t a, int64_t b) { return a - b * cotan_floordiv(a, b); }
#endif"""


def _word(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name)[:_LONGEST_NAME].strip("_")


def identifier(name: str) -> str:
    """A C identifier that looks like `name`. Every use adds a suffix, so it cannot be a keyword."""
    word = _word(name)
    return word if word[:1].isalpha() else f"program_{word}".rstrip("_")


def _identifiers(prefix: str, names: Sequence[str | None]) -> list[str]:
    """One for each name. They differ in upper case too."""
    taken: dict[str, str] = {}
    for position, name in enumerate(names):
        word = f"{prefix}_{_word(name or '') or position}"
        while word.upper() in taken:
            word += f"_{position}"
        taken[word.upper()] = word
    return list(taken.values())


def _string(text: str) -> str:
    """A C string, which is also safe inside a comment: it has no `*`, `/` or trigraph."""
    data = text.encode(errors="backslashreplace")[:_LONGEST_STRING].decode(errors="ignore").encode()
    return '"' + re.sub(rb"[^\w !#%&'()+,.:;<=>\[\]^{|}~-]", lambda x: b"\\%03o" % x[0][0], data).decode() + '"'


def _element(spec: Spec) -> tuple[str, int]:
    """The C type in which an element is held, and how many of those it takes."""
    storage = spec.aval.storage
    if storage.name in _FLOATS:
        return _FLOATS[storage.name], 1 + (storage.kind == "c")
    if storage.kind in "iu":
        return f"{storage.name}_t", 1
    width = max(min(storage.itemsize, 4), 1)
    return f"uint{8 * width}_t", storage.itemsize // width


def _expression(size: Any, variables: dict[str, str]) -> str:
    if type(size) is int:
        return str(size)

    def factor(atom: Any) -> str:
        if type(atom) is str:
            return f"(int64_t)({variables[atom]})"
        return f"cotan_{atom[0]}({_expression(atom[1], variables)}, {_expression(atom[2], variables)})"

    terms = [" * ".join([str(n)] * (n != 1 or not atoms) + list(map(factor, atoms))) for n, atoms in size.terms]
    return f"({' + '.join(terms)})"


class _Array(NamedTuple):
    identifier: str
    name: str | None
    spec: Spec
    qualifier: str


def header(program: Program, name: str, variables: Sequence[str], cpu: str) -> str:
    """`name` is an identifier, and `variables` are the symbolic sizes in the order that the entry point takes them."""
    prefix, arrays = name.upper(), []
    for side, names, specs, qualifier in [
        ("in", [op.name for op in program.parameters], program.input_specs, "const "),
        ("out", program.output_names, program.output_specs, ""),
    ]:
        arrays += [_Array(*parts, qualifier) for parts in zip(_identifiers(side, names), names, specs)]
    sizes = dict(zip(variables, _identifiers("size", variables)))
    given = f"({', '.join(sizes.values())})" if sizes else ""

    macros, parameters = [], [f"int64_t {size}" for size in sizes.values()]
    for array in arrays:
        (element, parts), macro = _element(array.spec), f"{prefix}_{array.identifier.upper()}"
        count = _expression(math.prod(array.spec.shape) * parts, sizes)
        macros += ["", f"/* {_string(repr(array.spec))} */", f"#define {macro}_COUNT{given} {count}"]
        macros += [] if array.name is None else [f"#define {macro}_NAME {_string(array.name)}"]
        parameters.append(f"{array.qualifier}{element} *{array.identifier}")
    listed = "".join(f"\n    {parameter}," for parameter in parameters).rstrip(",") or "void"
    definitions = "\n".join([_SIZE_FUNCTIONS] * bool(sizes) + macros)
    return f"""/* Written by `cotan build`, for the processor {_string(cpu)}. */
#ifndef {prefix}_COTAN_H
#define {prefix}_COTAN_H

#include <stdint.h>

#define {prefix}_NAME {_string(program.name)}
#define {prefix}_OK 0
#define {prefix}_INVALID_ARGUMENT {INVALID_ARGUMENT} /* a null pointer, an overlapping output, a bad size or bool */
#define {prefix}_OUT_OF_MEMORY {OUT_OF_MEMORY}
{definitions}

#ifdef __cplusplus
extern "C" {{
#endif

/* Runs the program, and gives {prefix}_OK or an error. Each array has COUNT elements, in row-major order.
   Several threads may call it at once, each with its own outputs. */
int {name}_run({listed});

/* Sets how many threads one call may use; 0 restores the default. The results are the same for any number. */
void {name}_set_threads(int count);

#ifdef __cplusplus
}}
#endif

#endif
"""
