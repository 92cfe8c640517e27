"""`unroll`: scans written out step by step."""

import functools
from typing import Any

from cotan import lax
from cotan._core.jaxpr import Jaxpr, jaxprs_in_params
from cotan._core.lists import split_list
from cotan.lax._creation import zeros
from cotan.program._builder import conformed
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._interpret import Context
from cotan.program._program import Program, check_program
from cotan.program._rewriting import rewrite
from cotan.program._tracing import body_program

_MOST_OPERATIONS = 1 << 20


def _unrolled_size(jaxpr: Jaxpr) -> int:
    if _unrolled_size not in jaxpr.memo:
        total = 1
        for eqn in jaxpr.eqns:
            steps = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
            if type(steps) is not int:
                raise ProgramError(ErrorKind.InvalidDimension, f"A scan of symbolic length {steps} cannot be unrolled.")
            total += 1 + steps * sum(map(_unrolled_size, jaxprs_in_params(eqn.params)))
        jaxpr.memo[_unrolled_size] = total
    return jaxpr.memo[_unrolled_size]


def _steps(ctx: Context) -> list[Any]:
    params, builder = ctx.op.params, ctx.builder
    consts, carry, xs = split_list(ctx.args, params["num_consts"], params["num_carry"])
    if params["length"] == 0:
        results = carry + [builder.call(functools.partial(zeros, spec.aval)) for spec in ctx.op.result[len(carry) :]]
    else:
        body, rows = unroll(body_program(params["jaxpr"])), {}
        for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
            slices = [builder.call(functools.partial(lax.index_in_dim, index=step, keepdims=False), x) for x in xs]
            carry, rows[step] = split_list(builder.call(body, *consts, *carry, *slices), len(carry))
        columns = zip(*[rows[step] for step in sorted(rows)])
        results = carry + [builder.bind(lax.stack_p, *column, axis=0) for column in columns]
    return [conformed(x, spec, "A result of scan", by_name=False) for x, spec in zip(results, ctx.op.result)]


def unroll(p: Program) -> Program:
    """The program with each scan, nested ones too, replaced by a copy of its body for each step."""
    check_program(p)
    if (size := _unrolled_size(p.jaxpr.jaxpr)) > _MOST_OPERATIONS:
        message = f"Unrolled, {p.name} would have {size} operations, but the limit is {_MOST_OPERATIONS}."
        raise ProgramError(ErrorKind.SizeOverflow, f"{message} Keep the scan: it compiles to a native loop.")
    return rewrite(p, lambda ctx: _steps(ctx) if ctx.op.primitive is lax.scan_p else None)
