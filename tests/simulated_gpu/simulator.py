"""A GPU on NumPy. It runs real PTX, with one array element for each thread of many blocks at a time.

Threads that branch apart wait at barriers and shuffles as they would on a GPU. Global addresses are the host's.
"""

import bisect
import functools
import re

import numpy as np

from simulated_gpu.arithmetic import TYPES, U32, arithmetic, unsigned
from simulated_gpu.memory import Fault, Region

_THREADS_AT_ONCE = 1 << 15
_SHARED_BYTES = 48 << 10
_FUNCTION = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?(\w+)\s*\(([^)]*)\)([^{;]*)\{(.*?)\n\}", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s]+")
_WIDTHS = {"p": TYPES["pred"], "rs": TYPES["u16"], "r": U32, "rd": TYPES["u64"], "SP": TYPES["u64"]}
_WIDTHS |= {"SPL": TYPES["u64"], "tmp": TYPES["u16"]}
_ATOMICS = {"add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or}


@functools.cache
def _immediate(text, dtype):
    """A constant operand, or None for a register or a name."""
    if not re.match(r"-?\d", text):
        return None
    bits = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    return np.array([bits != 0] if dtype.kind == "b" else [bits % 256**dtype.itemsize], unsigned(dtype)).view(dtype)


def _reader(text, dtype):
    if (value := _immediate(text, dtype)) is not None:
        return lambda registers: value
    bits = unsigned(dtype)
    return lambda registers: (
        x.view(dtype) if (x := registers[text]).itemsize == bits.itemsize else x.astype(bits).view(dtype)
    )


@functools.cache
def _writer(name):
    """A register holds bits. A narrower integer is extended by its sign."""
    dtype = _WIDTHS[name.strip("%0123456789")] if name != "_" else U32

    def write(registers, x):
        if x.itemsize == dtype.itemsize:
            registers[name] = x.view(dtype)
        else:
            registers[name] = (x if x.dtype.kind == "i" else x.view(unsigned(x.dtype))).astype(dtype)

    return write


def _listed(text):
    return re.findall(r"[^{}(),\s]+", text)


def _move(dtype, target, source):
    """Packing registers into a wider one, or the reverse."""
    names = _listed(target if target[0] == "{" else source)
    part, bits = np.dtype(f"u{dtype.itemsize // len(names)}"), 8 * dtype.itemsize // len(names)
    if target[0] != "{":
        reads, write = [_reader(name, part) for name in names], _writer(target)
        return lambda run, r: write(r, sum(read(r).astype(dtype) << bits * n for n, read in enumerate(reads)))
    read, writes = _reader(source, dtype), list(map(_writer, names))
    return lambda run, r: [write(r, (read(r) >> bits * n).astype(part)) for n, write in enumerate(writes)]


def _access(name, options, operands):
    dtype, space = TYPES[options[-1]], next((x for x in options if x in ("global", "shared", "local", "param")), None)
    base, offset = re.fullmatch(r"\[([^+\]]+)(?:\+(-?\d+))?\]", operands[name != "st"]).groups("0")
    names, offset = _listed(operands[name == "st"]), int(offset)
    if space == "param":
        read, write = _reader(base if name == "ld" else names[0], dtype), name == "ld" and _writer(names[0])
        assert offset == 0 and len(names) == 1
        return (lambda run, r: write(r, read(r))) if name == "ld" else (lambda run, r: r.update({base: read(r)}))
    if name == "st":
        reads = [_reader(x, unsigned(dtype)) for x in names]
        return lambda run, r: run.store(space, r[base].view("i8") + offset, [read(r) for read in reads])
    writes = list(map(_writer, names))
    if name == "atom":
        reads = [_reader(x, dtype) for x in operands[2:]]
        return lambda run, r: writes[0](
            r, run.atomic(space, options[-2], r[base].view("i8") + offset, *[read(r) for read in reads])
        )
    kind = "constant" if "nc" in options else "read"

    def load(run, registers):
        for write, x in zip(writes, run.load(space, kind, registers[base].view("i8") + offset, dtype, len(writes))):
            write(registers, x)

    return load


def _instruction(opcode, operands):
    """A function of a run and its registers."""
    name, *options = opcode.split(".")
    if name in ("ld", "st", "atom"):
        return _access(name, options, operands)
    if name == "bar":
        return lambda run, r: run.pass_barrier()
    if name == "call":
        (result,), function, arguments = _listed(operands[0]), operands[1], _listed(operands[2])
        return lambda run, r: r.update({result: run.call(function, [r[x] for x in arguments])})
    if name == "mov" and "{" in "".join(operands):
        return _move(TYPES[options[-1]], *operands)
    write = _writer(operands[0])
    if name == "shfl":
        assert options == ["sync", "bfly", "b32"] and operands[3:] == ["31", "-1"]
        read, distance = _reader(operands[1], U32), int(operands[2])
        return lambda run, r: write(r, run.spread(read(r))[run.numbers ^ distance])
    function, types = arithmetic(opcode)
    reads = [_reader(*pair) for pair in zip(operands[1:], types, strict=True)]
    return lambda run, r: write(r, function(*[read(r) for read in reads]))


class _Stretch:
    """Instructions that run in a row. `together` threads must have arrived first; 0 stands for a whole block."""

    def __init__(self, together=1):
        self.together, self.code, self.written = together, [], set()
        self.test = self.target = None


class _Function:
    def __init__(self, parameters, directives, body):
        self.parameters = re.findall(r"(\w+)\s*(?:,|$)", parameters)
        self.most_threads = int(found[1]) if (found := re.search(r"\.maxntid (\d+)", directives)) else 1024
        arrays = re.findall(r"\.(shared|local) \.align \d+ \.b8\s+(\w+)\[(\d+)\]", body)
        self.arrays = [(space, name, int(size)) for space, name, size in arrays]
        self.stretches, self.labels, lasting = [_Stretch()], {}, set()
        for label, statement in re.findall(r"(\$\w+):|(?:[\s{}]*\n|\s*\{ )?\s*([.@a-z][^;]*);", body):
            if label:
                self.labels[label] = len(self.stretches)
                self.stretches.append(_Stretch())
            elif statement[0] != ".":
                lasting |= self._add(statement)
        for stretch in self.stretches:
            stretch.written &= lasting

    def _add(self, statement):
        """Add an instruction, and give the registers that it takes from other stretches."""
        test, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
        operands, name = _OPERAND.findall(rest), opcode.partition(".")[0]
        if name in ("bar", "shfl"):
            self.stretches.append(_Stretch(32 if name == "shfl" else 0))
        stretch, results = self.stretches[-1], int(name not in ("st", "bra", "ret", "bar"))
        taken = set(re.findall(r"%\w+", " ".join([test or "", *operands[results:]]))) - stretch.written
        stretch.written.update(*map(_listed, operands[:results]))
        if name in ("bra", "ret"):
            stretch.test, stretch.target = test, operands[0] if operands else "end"
            self.stretches.append(_Stretch())
        else:
            assert test is None, statement
            stretch.code.append(_instruction(opcode, operands))
        return taken


class _Run:
    """Some blocks of a launch. `active` says which of their threads run the current stretch."""

    def __init__(self, module, regions, first, blocks, threads):
        self.module, self.regions, self.threads = module, sorted(regions, key=lambda x: x.address), threads
        self.starts = [region.address for region in self.regions]
        self.numbers = np.arange(blocks * threads)
        self.stamps = self.numbers + first * threads + 1
        self.active = np.ones(blocks * threads, bool)

    def spread(self, x):
        return x if x.size == self.numbers.size else np.broadcast_to(x, self.numbers.shape)

    def pass_barrier(self):
        self.stamps = self.stamps + (self.active.astype("i8") << 32)

    def _located(self, space, addresses, size, count):
        """For each region that the active threads touch: it, those threads, and the positions of their elements."""
        threads = self.numbers[self.active]
        addresses = self.spread(addresses)[threads]
        if (addresses & (size * count - 1)).any():
            raise Fault(f"a misaligned access of {size * count} bytes")
        while threads.size:
            region = self.regions[bisect.bisect(self.starts, int(addresses[0])) - 1] if self.regions else None
            offsets = addresses - (region.address if region else 0)
            inside = (offsets >= 0) & (offsets <= (region.nbytes if region else 0) - size * count)
            if not inside[0] or space not in (None, region.space):
                raise Fault(f"an access to {space} memory is out of bounds, at {int(addresses[0]):#x}")
            mine, offsets = (threads, offsets) if inside.all() else (threads[inside], offsets[inside])
            if region.space != "global":
                offsets = offsets + region.pitch * (mine // self.threads if region.space == "shared" else mine)
            yield region, mine, (offsets // size)[:, None] + np.arange(count)
            threads, addresses = threads[~inside], addresses[~inside]

    def load(self, space, kind, addresses, dtype, count):
        values = np.zeros((count, self.numbers.size), dtype)
        for region, threads, positions in self._located(space, addresses, dtype.itemsize, count):
            region.track(kind, positions, dtype.itemsize, self.stamps[threads], self.threads)
            values[:, threads] = region.typed(dtype)[positions.T]
        return values

    def store(self, space, addresses, values):
        for region, threads, positions in self._located(space, addresses, values[0].itemsize, len(values)):
            rows = np.stack([self.spread(x)[threads] for x in values], 1)
            region.store(positions, rows, self.stamps[threads], self.threads)

    def atomic(self, space, name, addresses, *operands):
        """Only a swap gives the old values. Other updates are made last thread first, since no order is promised."""
        found = np.zeros(self.numbers.size, operands[0].dtype)
        for region, threads, positions in self._located(space, addresses, found.itemsize, 1):
            region.track("atomic", positions, found.itemsize, self.stamps[threads], self.threads)
            values = [self.spread(x)[threads] for x in operands]
            if name == "cas":
                found[threads] = region.compare_and_swap(positions[:, 0], *values)
            else:
                _ATOMICS[name].at(region.typed(found.dtype), positions[::-1, 0], values[0][::-1])
        return found

    def call(self, name, arguments):
        function, callers = self.module.function(name), self.active
        registers = _Registers(zip(function.parameters, arguments, strict=True))
        self.run(function, registers)
        self.active = callers
        return registers["func_retval0"]

    def _next(self, function, waiting):
        """The first stretch that some threads can start, and those threads."""
        for number in sorted(waiting):
            threads, together = waiting[number], function.stretches[number].together
            if together != 1 and not threads.all():
                size = together or self.threads
                threads = np.repeat(threads.reshape(-1, size).all(1), size)
                if not threads.any():
                    continue
            if threads is waiting[number] or not (left := waiting[number] & ~threads).any():
                del waiting[number]
            else:
                waiting[number] = left
            return number, threads
        raise Fault("threads wait at a barrier or a shuffle that others never reach")

    def run(self, function, registers):
        waiting = {0: self.active}
        while waiting:
            number, self.active = self._next(function, waiting)
            stretch, threads = function.stretches[number], self.active
            names = () if threads.all() else (*stretch.written, "func_retval0")
            before = {name: registers[name] for name in names if name in registers}
            for instruction in stretch.code:
                instruction(self, registers)
            for name, old in before.items():
                registers[name] = np.where(threads, registers[name], old)
            target = function.labels.get(stretch.target) if stretch.target else number + 1
            paths = [(target, threads)]
            if stretch.test is not None:
                taken = registers[stretch.test.lstrip("!")] != (stretch.test[0] == "!")
                paths = [(target, threads & taken), (number + 1, threads & ~taken)]
            for target, going in paths:
                if target is not None and going.any():
                    waiting[target] = waiting[target] | going if target in waiting else going


class _Registers(dict):
    def __missing__(self, name):
        """A register that nothing has written to, which LLVM uses for values that do not matter."""
        return np.full(1, 0xCB, _WIDTHS[name.strip("%0123456789")])


class Module:
    def __init__(self, ptx):
        self._texts = {name: parts for name, *parts in _FUNCTION.findall(re.sub(r"//.*", "", ptx))}
        self.function = functools.cache(lambda name: _Function(*self._texts[name]))

    def launch(self, name, blocks, threads, args, allocations):
        """Run a kernel. `args` are integers, and it may touch only `allocations`, each an address and a size."""
        kernel = self.function(name)
        shared = sum(size for space, _, size in kernel.arrays if space == "shared")
        if not (0 < blocks < 2**31 and 0 < threads <= kernel.most_threads and shared <= _SHARED_BYTES):
            raise Fault(f"{name} cannot run as {blocks} blocks of {threads} threads with {shared} bytes shared")
        regions = [Region("global", *allocation) for allocation in dict.fromkeys(allocations) if allocation[1]]
        given = {name: np.array([x % 2**64], "u8") for name, x in zip(kernel.parameters, args, strict=True)}
        step = max(_THREADS_AT_ONCE // threads, 1)
        for first in reversed(range(0, blocks, step)):
            count, registers, own = min(step, blocks - first), _Registers(given), []
            for n, (space, symbol, size) in enumerate(kernel.arrays, 1):
                own.append(Region(space, n << 24, size, count * (threads if space == "local" else 1)))
                registers[symbol] = np.array([n << 24], "u8")
            run = _Run(self, regions + own, first, count, threads)
            registers["%tid.x"] = (run.numbers % threads).astype(U32)
            registers["%ctaid.x"] = (run.numbers // threads + first).astype(U32)
            with np.errstate(all="ignore"):
                run.run(kernel, registers)
