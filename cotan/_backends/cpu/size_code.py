"""The values of symbolic sizes, as LLVM instructions. `%sizes` points to the value of each variable."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cotan._compiler.sizes import DERIVED, MAX_VARIABLE, NeedsConstant

Emit = Callable[[str], str]  # adds an instruction, and gives the name of its result


def value(emit: Emit, size: Any, variables: Sequence[str]) -> str:
    """The value of a size. Nothing here traps, whatever the variables are."""
    if isinstance(size, int):
        return _constant(size)
    total = None
    for coefficient, atoms in getattr(size, "dim", size).terms:
        term = _constant(coefficient)
        for atom in atoms:
            factor = _atom(emit, atom, variables)
            term = factor if term == "1" else emit(f"mul i64 {term}, {factor}")
        total = term if total is None else emit(f"add i64 {total}, {term}")
    return total or "0"


def _constant(number: int) -> str:
    if abs(number) >= 2**63:
        raise NeedsConstant(f"a size has the factor {number}, which does not fit in 64 bits")
    return str(number)


def _atom(emit: Emit, atom: Any, variables: Sequence[str]) -> str:
    if isinstance(atom := DERIVED.get(atom, atom), str):
        if atom not in variables:
            raise NeedsConstant(f"no input has the size '{atom}'")
        return emit(f"load i64, ptr {emit(f'getelementptr i64, ptr %sizes, i64 {variables.index(atom)}')}")
    operation, left, right = atom
    a, b = value(emit, left, variables), value(emit, right, variables)
    if operation in ("max", "min"):
        return emit(f"call i64 @llvm.s{operation}.i64(i64 {a}, i64 {b})")
    a = emit(f"call i64 @llvm.smax.i64(i64 {a}, i64 {1 - 2**63})")
    b = emit(f"select i1 {emit(f'icmp eq i64 {b}, 0')}, i64 1, i64 {b}") if b[0] == "%" else b
    quotient, remainder = emit(f"sdiv i64 {a}, {b}"), emit(f"srem i64 {a}, {b}")
    # The instructions round towards zero, and sizes round down.
    opposed = emit(f"icmp slt i64 {emit(f'xor i64 {remainder}, {b}')}, 0")
    lowered = emit(f"and i1 {opposed}, {emit(f'icmp ne i64 {remainder}, 0')}")
    result, change = (quotient, "-1") if operation == "floordiv" else (remainder, b)
    return emit(f"add i64 {result}, {emit(f'select i1 {lowered}, i64 {change}, i64 0')}")


def measure(variables: Sequence[str], conditions: Iterable[tuple[Any, Any]], results: Sequence[Any]) -> str:
    """`i32 measure(sizes, out)`, which writes the results to `out`.

    It gives 0 if the program's code is valid for these sizes: all are in range, and each condition's pair is in order.
    """
    names: dict[str, str] = {}
    faults: list[str] = []

    def plain(instruction: str) -> str:
        return names.setdefault(instruction, f"%v{len(names)}")

    def emit(instruction: str) -> str:
        operation, _, operands = instruction.partition(" i64 ")
        if operation not in ("mul", "add"):
            return plain(instruction)
        pair = plain(f"call {{i64, i1}} @llvm.s{operation}.with.overflow.i64(i64 {operands.replace(', ', ', i64 ')})")
        faults.append(plain(f"extractvalue {{i64, i1}} {pair}, 1"))
        return plain(f"extractvalue {{i64, i1}} {pair}, 0")

    for name in variables:
        faults.append(plain(f"icmp uge i64 {plain(f'sub i64 {_atom(emit, name, variables)}, 1')}, {MAX_VARIABLE}"))
    for least, most in conditions:
        faults.append(plain(f"icmp sgt i64 {value(emit, least, variables)}, {value(emit, most, variables)}"))
    stores = [
        f"store i64 {value(emit, x, variables)}, ptr {plain(f'getelementptr i64, ptr %out, i64 {n}')}"
        for n, x in enumerate(results)
    ]
    fault = "false"
    for other in dict.fromkeys(faults):
        fault = plain(f"or i1 {fault}, {other}")
    status = plain(f"zext i1 {fault} to i32")
    lines = "\n".join([*(f"{name} = {instruction}" for instruction, name in names.items()), *stores])
    return f"define i32 @measure(ptr %sizes, ptr %out) nounwind noinline optnone {{\n{lines}\nret i32 {status}\n}}\n"
