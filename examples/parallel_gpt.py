"""One small GPT, trained in five ways that all give the same losses.

    python examples/parallel_gpt.py --devices 4 data sharded tensor pipeline
    mpiexec -n 4 python examples/parallel_gpt.py --mpi data sharded tensor pipeline

The first three differ only in the shardings of the parameters and the batch. The pipeline is written with `shard_map`.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import cotan as jax
import cotan.numpy as jnp
from cotan import NamedSharding, P, lax
from cotan.sharding import Mesh

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH, MICROBATCHES = 32, 16, 32, 4, 4, 8, 4
AXIS = "devices"
STRATEGIES = ("single", "data", "sharded", "tensor", "pipeline")
LAYER_SHAPES = {
    "qkv": (WIDTH, 3, HEADS, WIDTH // HEADS),
    "out": (HEADS, WIDTH // HEADS, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}
SHAPES = {"tokens": (VOCABULARY, WIDTH), "places": (LENGTH, WIDTH), "head": (WIDTH, VOCABULARY)}
SHAPES |= {name: (LAYERS, *shape) for name, shape in LAYER_SHAPES.items()}
TENSOR_SPECS = {
    "qkv": P(None, None, None, AXIS),
    "out": P(None, AXIS),
    "up": P(None, None, AXIS),
    "down": P(None, AXIS),
}
Tree = dict[str, Any]


def parameter_spec(strategy: str, name: str) -> P:
    if strategy == "sharded":
        return P(None, AXIS) if name in LAYER_SHAPES else P(AXIS)
    if strategy == "tensor":
        return TENSOR_SPECS.get(name, P())
    return P(AXIS) if strategy == "pipeline" and name in LAYER_SHAPES else P()


def initial_state() -> Tree:
    keys = jax.random.split(jax.random.key(0), len(SHAPES))
    params = {name: 0.1 * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, SHAPES.items())}
    return {"params": params} | dict.fromkeys(("mean", "square"), jax.tree.map(jnp.zeros_like, params))


def normalise(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def mlp(layer: Tree, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ layer["up"]) @ layer["down"]


def attention(layer: Tree, x: jax.Array) -> jax.Array:
    query, key, value = jnp.einsum("btw,wchd->cbthd", x, layer["qkv"])
    return jnp.einsum("bthd,hdw->btw", jax.nn.dot_product_attention(query, key, value, is_causal=True), layer["out"])


def run_layers(layers: Tree, x: jax.Array) -> jax.Array:
    def block(x: jax.Array, layer: Tree) -> tuple[jax.Array, None]:
        x += attention(layer, normalise(x))
        return x + mlp(layer, normalise(x)), None

    return lax.scan(block, x, layers)[0]


def run_pipeline(layers: Tree, x: jax.Array) -> jax.Array:
    """One stage: at each tick it runs its own layers on a microbatch, and hands the result to the next stage."""
    stages, stage = lax.axis_size(AXIS), lax.axis_index(AXIS)
    feed = x.reshape(MICROBATCHES, -1, *x.shape[1:])
    feed = jnp.concatenate([feed, jnp.zeros((stages - 1, *feed.shape[1:]))])

    def tick(received: jax.Array, fresh: jax.Array) -> tuple[jax.Array, jax.Array]:
        done = run_layers(layers, jnp.where(stage == 0, fresh, received))
        return lax.ppermute(done, AXIS, [(n, n + 1) for n in range(stages - 1)]), done

    finished = lax.scan(tick, lax.pcast(jnp.zeros_like(feed[0]), AXIS, to="varying"), feed)[1][stages - 1 :]
    return lax.psum(jnp.where(stage == stages - 1, finished, 0), AXIS).reshape(x.shape)


def loss(params: Tree, batch: jax.Array, body: Callable[..., jax.Array]) -> jax.Array:
    x = params["tokens"][batch[:, :-1]] + params["places"]
    logits = normalise(body({name: params[name] for name in LAYER_SHAPES}, x)) @ params["head"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), batch[:, 1:, None], -1).mean()


def train_step(body: Callable[..., jax.Array], state: Tree, batch: jax.Array) -> tuple[Tree, jax.Array]:
    value, grads = jax.value_and_grad(loss)(state["params"], batch, body)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["mean"], grads)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, state["square"], grads)
    params = jax.tree.map(lambda p, m, s: p - 3e-3 * m / (jnp.sqrt(s) + 1e-6), state["params"], mean, square)
    return {"params": params, "mean": mean, "square": square}, value


def load_rows(step: int, index: tuple[slice, ...]) -> np.ndarray:
    """Some rows of one step's batch. Each counts upwards, from its own start and by its own stride."""
    starts = [np.random.default_rng([step, row]).integers(1, [VOCABULARY, 4]) for row in range(BATCH)[index[0]]]
    return np.array([(start + stride * np.arange(LENGTH + 1)) % VOCABULARY for start, stride in starts], np.int32)


def prepare(strategy: str) -> tuple[Any, Tree, Callable[[int], jax.Array]]:
    """The jitted step, the first state, and a function that loads this process's part of a batch."""
    if strategy == "single":
        step = jax.jit(functools.partial(train_step, run_layers))
        return step, jax.jit(initial_state)(), lambda n: jnp.asarray(load_rows(n, (slice(None),)))
    mesh = Mesh(jax.devices(), AXIS)
    of_params = {name: NamedSharding(mesh, parameter_spec(strategy, name)) for name in SHAPES}
    of_state = dict.fromkeys(("params", "mean", "square"), of_params)
    of_batch = NamedSharding(mesh, P(AXIS) if strategy in ("data", "sharded") else P())
    body = run_layers
    if strategy == "pipeline":
        body = jax.shard_map(run_pipeline, mesh=mesh, in_specs=(P(AXIS), P()), out_specs=P())
    step = jax.jit(functools.partial(train_step, body), out_shardings=(of_state, None), donate_argnums=0)

    def load(n: int) -> jax.Array:
        return jax.make_array_from_callback((BATCH, LENGTH + 1), of_batch, functools.partial(load_rows, n))

    return step, jax.jit(initial_state, out_shardings=of_state)(), load


def train(strategy: str, steps: int) -> list[float]:
    step, state, load = prepare(strategy)
    losses = []
    for n in range(steps):
        state, value = step(state, load(n))
        losses.append(float(value))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("strategies", nargs="+", choices=STRATEGIES)
    parser.add_argument("--devices", type=int, choices=(1, 2, 4), default=4, help="CPU devices in one process")
    parser.add_argument("--mpi", action="store_true", help="use one device in each process of an MPI job")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    if options.mpi:
        jax.distributed.initialize()
    else:
        jax.config.update("jax_num_cpu_devices", options.devices)
    for strategy in options.strategies:
        losses = train(strategy, options.steps)
        if jax.process_index() == 0:
            print(strategy, *[f"{value:.5f}" for value in losses])


if __name__ == "__main__":
    main()
