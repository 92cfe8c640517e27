"""The losses against NumPy in float64."""

import numpy as np
import pytest
from meshes import numbers
from scipy.special import log_softmax, logsumexp, softmax, xlogy

import cotan
from cotan import numpy as jnp
from cotan.test_util import check_grads
from cotan.toolkit import losses

Y, P = np.random.default_rng(0).uniform(0.05, 0.95, (2, 4, 5))
LOGITS = 3 * numbers(2, 6, 7).astype(np.float64)
LABELS = np.array([[0, 1, 6, 1, 3, 0], [2, 2, 0, 5, 4, 1]])
WEIGHTS = np.array([[1, 2, 1, 0.5, 0, 0], [1, 1, 1, 1, 1, 0]])
TOKEN_LOSSES = -np.take_along_axis(log_softmax(LOGITS, -1), LABELS[..., None], -1)[..., 0]
FORMULAS = {
    "mse": lambda y, p: np.mean((p - y) ** 2),
    "mae": lambda y, p: np.mean(abs(p - y)),
    "l2": lambda y, p: np.sum((p - y) ** 2),
    "hinge": lambda y, p: np.mean(np.maximum(0, 1 - y * p)),
    "log_cosh": lambda y, p: np.mean(np.log(np.cosh(p - y))),
    "nll": lambda y, p: -np.sum(y * np.log(p + 1e-8)),
    "binary_cross_entropy": lambda y, p: -np.mean(y * np.log(p + 1e-8) + (1 - y) * np.log(1 - p + 1e-8)),
}


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-5)


@pytest.mark.parametrize("name", FORMULAS)
def test_simple_losses(name):
    loss = getattr(losses, name)
    close(loss(4 * Y - 1, P), FORMULAS[name](4 * Y - 1, P))
    labels, sure = np.array([0, 1, 1, 0]), np.array([0.0, 1.0, 0.25, 1.0])  # binary labels are used as they are
    close(cotan.jit(loss)(labels, sure.astype(np.float16)), FORMULAS[name](labels, sure))
    with cotan.enable_x64():
        check_grads(lambda p: loss(4 * Y - 1, p), (P,), order=2)
    with pytest.raises(ValueError, match="every y with every p"):
        loss(Y[0], P[0, :, None])


def test_log_cosh_neither_overflows_nor_cancels():
    close(losses.log_cosh(0.0, -1e4), 1e4 - np.log(2))
    close(losses.log_cosh(0.0, 1e-5), 5e-11)
    close(cotan.vmap(cotan.grad(losses.log_cosh, 1))(jnp.zeros(3), jnp.array([-1e30, 0, 200])), [-1, 0, 1])


@pytest.mark.parametrize("ignored", [None, 0, 1, -100])
def test_ignore_index_is_compared_with_the_labels(ignored):
    labels = np.where(LABELS == 2, -100, LABELS) if ignored == -100 else LABELS
    loss, grads = cotan.value_and_grad(losses.cross_entropy, 1)(labels, LOGITS, ignored)
    close(loss, TOKEN_LOSSES[labels != ignored].mean())
    assert (np.asarray(grads).any(-1) == (labels != ignored)).all()


def test_labels_that_are_all_ignored_or_name_no_class():
    assert losses.cross_entropy(np.full((2, 6), -100), LOGITS, -100) == 0
    assert np.isnan(losses.cross_entropy(LABELS + 1, LOGITS)) and np.isnan(losses.cross_entropy(LABELS - 1, LOGITS))
    with pytest.raises(ValueError, match="integer labels of shape"):
        losses.cross_entropy(np.eye(7)[LABELS], LOGITS)


def test_loss_and_accuracy_average_over_each_row_first():
    valid, logits = WEIGHTS > 0, jnp.asarray(LOGITS)
    loss, _ = losses.cross_entropy_loss_and_accuracy(logits, LABELS, valid)
    close(loss, np.mean([row[kept].mean() for row, kept in zip(TOKEN_LOSSES, valid)]))
    tokens = np.where([[1, 0, 1, 0, 1, 1], [1, 0, 0, 0, 0, 1]], LOGITS.argmax(-1), LOGITS.argmin(-1))
    close(losses.cross_entropy_loss_and_accuracy(logits, tokens, valid)[1], (2 / 4 + 1 / 5) / 2)
    assert losses.cross_entropy_loss_and_accuracy(logits.astype(jnp.bfloat16), LABELS)[0].dtype == jnp.float32


def test_z_loss_and_the_cotangent_of_z():
    targets, log_total = softmax(numbers(2, 6, 7, seed=1), -1), logsumexp(LOGITS, -1)
    total, z = losses.cross_entropy_with_logits(LOGITS, targets, 0.01)
    close(z, 0.01 * log_total**2)
    close(total, 0.01 * log_total**2 - (targets * log_softmax(LOGITS, -1)).sum(-1))
    grads = cotan.grad(lambda x: losses.cross_entropy_with_logits(x, targets, 0.01)[1].sum())(LOGITS)
    close(grads, 0.02 * log_total[..., None] * softmax(LOGITS, -1))
    close(losses.cross_entropy_with_logits([0.0, 0.0, -np.inf], [1, 0, 0])[0], np.log(2))


SEGMENTS = np.array([[1, 1, 2, 2, 0, 0], [1, 1, 1, 1, 2, 2]])
PACKED = WEIGHTS / [[3, 3, 1.5, 1.5, 1, 1], [4, 4, 4, 4, 1, 1]]


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize(
    ("factor", "segments", "weights", "divisor"),
    [
        (None, None, WEIGHTS, 1),
        (8.0, None, WEIGHTS, 8),
        ("NUM_REAL_TARGET_TOKENS", None, WEIGHTS, 9.5),
        (losses.SpecialLossNormalizingFactor.NUM_TOTAL_TARGET_TOKENS, None, WEIGHTS, 12),
        ("AVERAGE_PER_SEQUENCE", None, WEIGHTS / [[4.5], [5]], 2),
        ("AVERAGE_PER_SEQUENCE", SEGMENTS, PACKED, 4),
    ],
)
def test_weighted_cross_entropy(smoothing, factor, segments, weights, divisor):
    soft, z = np.where(np.eye(7)[LABELS], 1 - smoothing, smoothing / 6), 1e-3 * logsumexp(LOGITS, -1) ** 2
    each = (xlogy(soft, soft) - soft * log_softmax(LOGITS, -1)).sum(-1) + z
    found = losses.compute_weighted_cross_entropy(
        LOGITS, LABELS, WEIGHTS, smoothing, 1e-3, factor, segment_ids=segments
    )
    close(found, [(weights * each).sum() / divisor, (weights * z).sum() / divisor, weights.sum()])
