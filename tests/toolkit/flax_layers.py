"""The quantised Flax layers, and the toolkit's other meetings with Flax and Optax. It runs under the alias."""

import functools
import tempfile

import jax
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

from cotan.toolkit import checkpoints, optimizers, quant
from cotan.toolkit.quant import QuantMode

key, cfg = jax.random.key(0), quant.config_v4()
x, w = jax.random.normal(key, (5, 16)), jax.random.normal(jax.random.key(1), (16, 8))
MATMUL = ((1,), (0,)), ((), ())


class Network(linen.Module):
    mode: QuantMode = QuantMode.TRAIN

    @linen.compact
    def __call__(self, x):
        x = linen.Dense(8, dot_general_cls=functools.partial(quant.QDotGeneral, cfg, rhs_quant_mode=self.mode))(x)
        return quant.QDense(3, cfg, rhs_quant_mode=self.mode)(x)


variables, product = Network().init(key, x), quant.make_dot_general(cfg)
first, second = (variables["params"][name]["kernel"] for name in ("Dense_0", "QDense_0"))
trained = Network().apply(variables, x)
assert list(variables) == ["params"]
np.testing.assert_array_equal(trained, product(product(x, first, MATMUL), second, MATMUL))

converted, stored = Network(QuantMode.CONVERT).apply(variables, x, mutable=["aqt"])
frozen = stored["aqt"]["Dense_0"]["QDotGeneral_0"]["qrhs"]
assert frozen["value"].dtype == np.int8
np.testing.assert_allclose(frozen["scale"], np.abs(first).max(0, keepdims=True) / 127.5, rtol=1e-6)
blank = jax.tree.map(np.zeros_like, variables)
del blank["params"]["QDense_0"]["kernel"]
np.testing.assert_array_equal(converted, trained)
np.testing.assert_allclose(jax.jit(Network(QuantMode.SERVE).apply)(blank | stored, x), trained, atol=1e-5)
assert jax.tree.structure(Network(QuantMode.SERVE).init(key, x)["aqt"]) == jax.tree.structure(stored["aqt"])
with pytest.raises(ValueError, match="aqt/Dense_0/QDotGeneral_0/qrhs"):
    Network(QuantMode.SERVE).apply(variables, x)

# `einsum` swaps its operands for the second of these, and the options must stay with theirs.
uneven = quant.DotGeneral(quant.DotGeneralRaw(*[quant.Tensor(quant.IntNumerics(bits)) for bits in (3, 8)]))
for subscripts, turn in (("bk,kn->bn", np.asarray), ("bk,kn->nb", np.transpose)):
    layer = quant.QEinsum(uneven, rhs_quant_mode=QuantMode.CONVERT)
    result, stored = jax.jit(lambda x, w: layer.apply({}, subscripts, x, w, mutable=["aqt"]))(x, w)
    np.testing.assert_allclose(turn(result), quant.make_dot_general(uneven)(x, w, MATMUL), atol=1e-5)
    assert stored["aqt"]["qrhs"]["value"].shape == w.shape


@jax.jit
def step(state, key):
    loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, x, rngs={"params": key}) ** 2).mean())(state.params)
    return state.apply_gradients(grads=grads), loss


tx = optax.chain(optax.clip_by_global_norm(1.0), optimizers.get_adamw_with_cosine_scheduler(30, 0.05)[0])
start = state = TrainState.create(apply_fn=Network().apply, params=variables, tx=optax.MultiSteps(tx, 2))
for own in jax.random.split(key, 60):
    state, loss = step(state, own)
assert loss < (trained**2).mean() / 10

with tempfile.TemporaryDirectory() as folder:
    manager = checkpoints.CheckpointManager(folder)
    manager.save_all(state)
    jax.tree.map(np.testing.assert_array_equal, manager.load(start), state)
    jax.tree.map(np.testing.assert_array_equal, checkpoints.load(manager.path(), mode="state_params"), state.params)
