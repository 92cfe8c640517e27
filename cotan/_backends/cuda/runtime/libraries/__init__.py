"""The work that NVIDIA's libraries do. An expansion asks for a routine by name, and `prepare` makes its call."""

import functools
from collections.abc import Callable
from typing import Any

from cotan._backends.cuda import plan
from cotan._backends.cuda.runtime.card import Card
from cotan._backends.cuda.runtime.libraries import cublas, cudnn, cufft, cusolver, nccl
from cotan._backends.cuda.runtime.libraries.binding import Call

_ROUTINES: dict[str, Callable[..., Call]] = {
    "convolution": cudnn.prepare_convolution,
    "attention": cudnn.prepare_attention,
    "fft": cufft.prepare,
    "lapack": cusolver.prepare,
    "geev": cusolver.prepare_geev,
}


def expansions(card: Card) -> dict[str, Callable[..., Any]]:
    """By a primitive's name, what it becomes on this GPU. NotImplemented leaves it to generated code."""
    return {
        "conv_general_dilated": functools.partial(cudnn.convolution, card),
        "fused_attention": functools.partial(cudnn.attention, card),
        "fused_attention_backward": functools.partial(cudnn.attention, card),
        "fft": cufft.transform,
        "exchange": nccl.exchange,
        **cusolver.expansions(),
    }


def prepare(card: Card, step: plan.Matmul | plan.LibraryCall, member: nccl.Member | None) -> Call:
    if isinstance(step, plan.Matmul):
        return cublas.prepare(card, step)
    name, options = step.routine
    if name == "collective":
        assert member is not None
        return member.prepare(*options)
    return card.remembered(step.routine, lambda: _ROUTINES[name](card, *options))
