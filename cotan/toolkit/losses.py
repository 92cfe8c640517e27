"""Losses. The simple ones take `(y, p)`: the truth, then the prediction. All are computed in at least float32."""

import enum
import math
from typing import Any

from cotan import Array, nn
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit._arrays import squared, widened

__all__ = [
    "SpecialLossNormalizingFactor",
    "binary_cross_entropy",
    "compute_weighted_cross_entropy",
    "cross_entropy",
    "cross_entropy_loss_and_accuracy",
    "cross_entropy_with_logits",
    "hinge",
    "l2",
    "log_cosh",
    "mae",
    "mse",
    "nll",
]

_EPSILON = 1e-8


def _pair(y: Any, p: Any) -> tuple[Array, Array]:
    y, p = widened(y), widened(p)
    if jnp.broadcast_shapes(y.shape, p.shape) not in (y.shape, p.shape):
        raise ValueError(
            with_user_line(f"Shapes {y.shape} and {p.shape} would compare every y with every p. Reshape one of them.")
        )
    return y, p


def _error(y: Any, p: Any) -> Array:
    y, p = _pair(y, p)
    return p - y


def mse(y: Any, p: Any) -> Array:
    """The mean squared error."""
    return jnp.mean(squared(_error(y, p)))


def mae(y: Any, p: Any) -> Array:
    """The mean absolute error."""
    return jnp.mean(jnp.abs(_error(y, p)))


def l2(y: Any, p: Any) -> Array:
    """The sum of the squared errors."""
    return jnp.sum(squared(_error(y, p)))


def hinge(y: Any, p: Any) -> Array:
    """The mean of `max(0, 1 - y * p)`, for labels of -1 and 1."""
    y, p = _pair(y, p)
    return jnp.mean(jnp.maximum(0, 1 - y * p))


def log_cosh(y: Any, p: Any) -> Array:
    """The mean of `log(cosh(p - y))`, which neither overflows for large errors nor cancels for small ones."""
    error = _error(y, p)
    is_small = jnp.abs(error) < 1
    small = jnp.log1p(2 * jnp.sinh(jnp.where(is_small, error, 0) / 2) ** 2)
    return jnp.mean(jnp.where(is_small, small, jnp.logaddexp(error, -error) - math.log(2)))


def nll(y: Any, p: Any) -> Array:
    """The negative log likelihood `-sum(y * log(p))` of probabilities `p`."""
    y, p = _pair(y, p)
    return -jnp.sum(y * jnp.log(p + _EPSILON))


def binary_cross_entropy(y: Any, p: Any) -> Array:
    """The mean cross-entropy of probabilities `p` against labels from 0 to 1."""
    y, p = _pair(y, p)
    return -jnp.mean(y * jnp.log(p + _EPSILON) + (1 - y) * jnp.log(1 - p + _EPSILON))


def _label_logits(logits: Array, labels: Any, kept: Array) -> Array:
    """The logit of each kept label, and NaN for one that names no class."""
    labels = jnp.asarray(labels)
    if labels.shape != logits.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            with_user_line(
                f"Logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, got "
                f"{labels.dtype} of shape {labels.shape}. cross_entropy_with_logits takes one-hot or soft targets."
            )
        )
    labels = labels.astype(int)
    picked = jnp.take_along_axis(logits, jnp.where(kept, labels, 0)[..., None], -1, mode="clip")[..., 0]
    return jnp.where(kept & ((labels < 0) | (labels >= logits.shape[-1])), jnp.nan, picked)


def _token_losses(logits: Array, labels: Any, kept: Array) -> Array:
    picked = _label_logits(logits, labels, kept)
    return jnp.where(kept, nn.logsumexp(logits, -1) - picked, 0)


def _nonzero(divisor: Array) -> Array:
    return jnp.where(divisor == 0, 1, divisor)


def cross_entropy(labels: Any, logits: Any, ignore_index: int | None = None) -> Array:
    """The mean cross-entropy over the integer labels that are not `ignore_index`, or 0 if there are none."""
    labels = jnp.asarray(labels)
    kept = jnp.ones(labels.shape, bool) if ignore_index is None else labels.astype(int) != ignore_index
    losses = _token_losses(widened(logits), labels, kept)
    return losses.sum() / _nonzero(kept.sum(dtype=losses.dtype))


def cross_entropy_loss_and_accuracy(logits: Any, tokens: Any, valid: Any = None) -> tuple[Array, Array]:
    """The loss and the accuracy in float32, each averaged over a row's valid tokens and then over the rows."""
    logits = jnp.asarray(logits, jnp.float32)
    kept = jnp.broadcast_to(True if valid is None else jnp.asarray(valid) > 0, logits.shape[:-1])
    losses = _token_losses(logits, tokens, kept)
    correct = kept & (jnp.argmax(logits, -1) == jnp.asarray(tokens))
    counts = _nonzero(kept.sum(-1, dtype=jnp.float32))
    return jnp.mean(losses.sum(-1) / counts), jnp.mean(correct.sum(-1, dtype=jnp.float32) / counts)


def cross_entropy_with_logits(logits: Any, targets: Any, z_loss: float = 0.0) -> tuple[Array, Array]:
    """For each distribution in `targets`, the cross-entropy plus Z, and Z alone, where Z = z_loss * logsumexp²."""
    logits, targets = widened(logits), widened(targets)
    if logits.shape != targets.shape:
        raise ValueError(
            with_user_line(f"Logits of shape {logits.shape} need one-hot or soft targets of it, got {targets.shape}.")
        )
    log_total = nn.logsumexp(logits, -1)
    is_masked = jnp.isneginf(logits) & (targets == 0)
    z = z_loss * log_total**2
    return z - jnp.sum(targets * jnp.where(is_masked, 0, logits - log_total[..., None]), -1), z


class SpecialLossNormalizingFactor(enum.Enum):
    """Divisors that depend on the batch: the total weight, the number of targets, or the number of sequences."""

    NUM_REAL_TARGET_TOKENS = 1
    NUM_TOTAL_TARGET_TOKENS = 2
    AVERAGE_PER_SEQUENCE = 3


def _per_sequence(weights: Array, segment_ids: Any) -> Array:
    """The weights, rescaled to sum to 1 over each run of equal segment ids in a row."""
    if segment_ids is None:
        return weights / _nonzero(weights.sum(-1, keepdims=True))
    ids = jnp.broadcast_to(jnp.asarray(segment_ids), weights.shape)
    starts = (ids != jnp.roll(ids, 1, -1)).at[..., 0].set(True)
    runs = jnp.cumsum(starts.ravel()).reshape(weights.shape) - 1
    return weights / _nonzero(jnp.zeros(weights.size, weights.dtype).at[runs].add(weights)[runs])


def compute_weighted_cross_entropy(
    logits: Any,
    targets: Any,
    weights: Any = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    loss_normalizing_factor: Any = None,
    *,
    segment_ids: Any = None,
) -> tuple[Array, Array, Array]:
    """The weighted sums of the loss and of its Z term, both over the normalising factor, and the sum of the weights.

    The smoothed targets' own entropy is subtracted, so a perfect model scores 0. The factor is a number, or a
    `SpecialLossNormalizingFactor` or its name; `segment_ids` tells `AVERAGE_PER_SEQUENCE` how rows are packed.
    """
    logits, factor, named = widened(logits), loss_normalizing_factor, SpecialLossNormalizingFactor
    weights = jnp.broadcast_to(jnp.asarray(1 if weights is None else weights, logits.dtype), logits.shape[:-1])
    if isinstance(factor, str):
        if factor.upper() not in named.__members__:
            raise ValueError(
                with_user_line(
                    f"Unknown loss_normalizing_factor {factor!r}. Use a number or one of {[*named.__members__]}."
                )
            )
        factor = named[factor.upper()]
    if factor is named.AVERAGE_PER_SEQUENCE:
        weights = _per_sequence(weights, segment_ids)
    if isinstance(factor, named):
        factor = weights.size if factor is named.NUM_TOTAL_TARGET_TOKENS else _nonzero(weights.sum())

    kept, classes = weights != 0, logits.shape[-1]
    log_total, picked = nn.logsumexp(logits, -1), _label_logits(logits, targets, kept)
    z = z_loss * log_total**2
    losses = log_total - picked + z
    if label_smoothing:
        if not 0 < label_smoothing <= 1 or classes < 2:
            raise ValueError(
                with_user_line(f"label_smoothing needs two classes and a value from 0 to 1, got {label_smoothing}.")
            )
        right, wrong = 1 - label_smoothing, label_smoothing / (classes - 1)
        entropy = -label_smoothing * math.log(wrong) - (right * math.log(right) if right else 0)
        losses = losses - wrong * jnp.sum(logits - picked[..., None], -1) - entropy
    total, z_total = (jnp.sum(weights * jnp.where(kept, x, 0)) / (1 if factor is None else factor) for x in (losses, z))
    return total, z_total, weights.sum()
