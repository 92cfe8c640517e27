"""Damages stored programs, reads them, and compiles and runs those that still load.

`python tests/wire_fuzzing.py SEED READS RUNS` tries READS mutants of each case, and runs at most RUNS of each. It is a
script so that a crash fails a test, and does not end them all.
"""

import collections
import contextlib
import faulthandler
import random
import struct
import sys
from unittest import mock

import numpy as np
from meshes import cpu_devices
from stored_programs import CASES, classifier, traced

import cotan
from cotan import program as cp
from cotan._compiler.graph import Graph
from cotan._core.jaxpr import jaxprs_in_params
from cotan.program._wire import catalogue
from cotan.program._wire.stream import Source

EDGES = [0, 1, 2, 3, 4, 7, 12, 64, 255, 1000, 2**16, 2**31 - 1, 2**32 - 1, 2**40, 2**55, 2**63 - 1, -1, -2, -(2**40)]


def fields(data):
    """Where each of the reader's steps lies."""
    found, take = [], Source.take

    def recording(self, count):
        found.append((self.position, count))
        return take(self, count)

    with mock.patch.object(Source, "take", recording):
        cp.loads(data)
    return [field for field in found[2:] if field[1]]


def mutant(data, places, rng):
    """Mostly a change to whole fields, which gets further into the reader than a change to bytes does."""
    data = bytearray(data)
    wide = [field for field in places if field[1] == 8] or places
    for start, count in sorted(rng.choices(rng.choice([places, wide]), k=rng.choice([1, 1, 1, 2, 3])), reverse=True):
        old, how = bytes(data[start : start + count]), rng.random()
        if old.decode("latin-1") in catalogue.NAMES:
            name = rng.choice(catalogue.NAMES).encode()
            data[start - 4 : start + count] = struct.pack("<I", len(name)) + name
        elif how < 0.85 and len(old) in (4, 8):
            number = int.from_bytes(old, "little") + rng.choice([-2, -1, 1, 2, 5]) if how < 0.55 else rng.choice(EDGES)
            data[start : start + count] = (number % 256**count).to_bytes(count, "little")
        elif how < 0.95:
            data[start : start + count] = rng.randbytes(count)
        else:
            source, length = rng.choice(places)
            data[start : start + rng.choice([0, count])] = data[source : source + rng.choice([0, length, 40])]
    return bytes(data)


def check_layout(size, shape, layout):
    if 0 not in shape:
        moves = [stride * (n - 1) for stride, n in zip(layout.strides, shape)]
        assert all(limit >= 0 for _, limit in layout.starts), layout
        moves += [stride * limit for stride, limit in layout.starts]
        low, high = (layout.offset + sum(pick(move, 0) for move in moves) for pick in (min, max))
        assert 0 <= low and high < size, f"{layout} of shape {shape} leaves {size} elements"


@contextlib.contextmanager
def checked_layouts():
    """Every read and write of compiled code goes through a view or an update, so each must lie within its array."""
    view, update = Graph.view, Graph.update

    def checked_view(self, x, shape, layout, *rest):
        check_layout(x.size, shape, layout) if x.op != "const" else None
        return view(self, x, shape, layout, *rest)

    def checked_update(self, target, values, how, *rest):
        check_layout(target.size, values.shape, how.layout) if target.size else None
        return update(self, target, values, how, *rest)

    with mock.patch.object(Graph, "view", checked_view), mock.patch.object(Graph, "update", checked_update):
        yield


def is_quick(jaxpr):
    """Whether a program is sure to end soon. A valid one may take any time or memory that it likes."""
    variables = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    if any(max(var.aval.size, *var.aval.shape, 0) > 5000 for var in variables):
        return False
    for eqn in jaxpr.eqns:
        sizes = np.abs([n for x in eqn.params.values() for n in cotan.tree.leaves(x) if type(n) is int], dtype=float)
        has_loops = eqn.primitive.name == "scan" or {"padding", "y"} & eqn.params.keys()
        if eqn.primitive.name == "while" or (has_loops and sizes.max(initial=0) > 100):
            return False
    return all(is_quick(body) for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params))


def run(program, rng):
    """Run a program on indices that lie far out of bounds."""
    generator, args = np.random.default_rng(rng.getrandbits(32)), []
    for spec in program.input_specs:
        choices = [0, 1, 2, -1, 3, 2**31 - 1, -(2**31)] if spec.aval.kind in "iu" else [0.25, 0.5, 1, 2]
        args.append(np.asarray(generator.choice(choices, spec.shape)).astype(spec.dtype))
    with checked_layouts():
        for x, spec in zip(cotan.block_until_ready(program(*args)), program.output_specs, strict=True):
            assert x._numpy().shape == spec.shape


def fuzz(data, rng, reads, runs, tally):
    places, seen = fields(data), {str(cp.loads(data).jaxpr)}
    for _ in range(reads):
        try:
            program = cp.loads(damaged := mutant(data, places, rng))
        except (cp.WireError, cp.ProgramError):
            tally["refused"] += 1
            continue
        tally["loaded"] += 1
        assert cp.loads(cp.dumps(program)).fingerprint() == program.fingerprint(), damaged
        plain = all(spec.aval.kind in "biufc" for spec in program.input_specs)
        if len(seen) <= runs and plain and is_quick(program.jaxpr.jaxpr) and (text := str(program.jaxpr)) not in seen:
            seen.add(text)
            try:
                run(program, rng)
                tally["ran"] += 1
            except (TypeError, ValueError, NotImplementedError, NameError):  # an expansion has found a type error
                tally["failed to compile"] += 1


def main(seed, reads, runs):
    rng, tally = random.Random(seed), collections.Counter()
    for program in [classifier(), *(traced(*case) for case in CASES.values())]:
        faulthandler.dump_traceback_later(300, exit=True)
        with cpu_devices(2):
            fuzz(cp.dumps(program), rng, reads, runs, tally)
    print(dict(tally))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
