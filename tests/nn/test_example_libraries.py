import numpy as np
import pytest
from oracle import assert_close, check, check_error, lookup

import cotan
from cotan.example_libraries import optimizers

PARAMS = {"w": np.float32([[1, -2, 0], [0.5, 3, -1]]), "b": (np.float32(0.7),)}
OPTIMIZERS = {
    "sgd": lambda o: o.sgd(o.piecewise_constant([0, 1], [0.1, 0.05, 0.01])),
    "momentum": lambda o: o.momentum(o.exponential_decay(0.1, 2, 0.5), 0.8),
    "nesterov": lambda o: o.nesterov(o.inverse_time_decay(0.1, 2, 0.5), 0.8),
    "adagrad": lambda o: o.adagrad(o.inverse_time_decay(0.1, 2, 0.5, staircase=True)),
    "rmsprop": lambda o: o.rmsprop(o.polynomial_decay(0.1, 2, 0.01, 2)),
    "rmsprop_momentum": lambda o: o.rmsprop_momentum(o.exponential_decay(0.1, 2, 0.5)),
    "adam": lambda o: o.adam(0.1),
    "adamax": lambda o: o.adamax(o.constant(0.1)),
    "sm3": lambda o: o.sm3(0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    def trained(lib, params):
        library = lookup(lib, "example_libraries.optimizers")
        init, update, get_params = OPTIMIZERS[name](library)
        state = init(params)
        for step in range(4):
            grads = library.clip_grads(lib.tree.map(lambda x: x**3, get_params(state)), 20.0)
            state = lib.jit(update)(step, grads, state)
        return get_params(state)

    check(trained, PARAMS, jit=False)


def test_a_state_unpacks_and_packs():
    state = optimizers.adam(0.1).init_fn(PARAMS)
    marked = optimizers.unpack_optimizer_state(state)
    assert_close(marked["w"].subtree[0], PARAMS["w"])
    assert cotan.tree.flatten(optimizers.pack_optimizer_state(marked))[1] == cotan.tree.structure(state)


def test_gradients_of_another_structure_are_refused():
    def mismatched(lib):
        init, update, _ = lookup(lib, "example_libraries.optimizers").sgd(0.1)
        update(0, PARAMS["w"], init(PARAMS))

    check_error(mismatched)


NETWORKS = {
    "dense": lambda s: s.serial(
        s.Flatten, s.Dense(5), s.Gelu, s.Dropout(0.7), s.BatchNorm(0), s.Dense(3), s.LogSoftmax
    ),
    "convolution": lambda s: s.serial(
        s.Conv(4, (3, 2), (2, 1), "SAME"), s.BatchNorm(), s.Relu, s.ConvTranspose(2, (2, 2))
    ),
    "channels_first": lambda s: s.serial(
        s.GeneralConv(("NCHW", "OIHW", "NCHW"), 2, (2, 2)), s.SumPool((2, 1), spec="NCHW")
    ),
    "branches": lambda s: s.serial(
        s.FanOut(2),
        s.parallel(s.MaxPool((2, 2), (2, 2), "SAME"), s.AvgPool((3, 3), (2, 2), "SAME")),
        s.FanInConcat(),
        s.FanOut(2),
        s.parallel(s.Identity, s.shape_dependent(lambda shape: s.Dense(shape[-1]))),
        s.FanInSum,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_stax(name):
    def outputs(lib, x):
        init, apply = NETWORKS[name](lookup(lib, "example_libraries.stax"))
        shape, params = init(lib.random.key(0), (-1 if name == "dense" else len(x), *x.shape[1:]))
        return np.array(shape), params, lib.jit(apply)(params, x, rng=lib.random.key(1))

    check(outputs, np.random.default_rng(0).normal(size=(4, 5, 6, 3)).astype(np.float32), jit=False, tol=1e-4)
