"""Train a classifier of three spirals, and store it for `predict.c`, which runs it with no Python.

python train.py spirals.ctnp
cotan build spirals.ctnp -o build
cc predict.c -Ibuild -Lbuild -lspirals -Wl,-rpath,build -o predict
echo "0.3 0.4  -0.5 0.1" | ./predict
"""

import sys
from pathlib import Path

import cotan as jax
import cotan.numpy as jnp
from cotan import export, program

CLASSES, WIDTHS, STEPS = 3, (2, 64, 64, 3), 1500
Layers = list[tuple[jax.Array, jax.Array]]


def spirals(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    radius_key, noise_key = jax.random.split(key)
    labels, radius = jnp.arange(count) % CLASSES, jax.random.uniform(radius_key, (count,), minval=0.1)
    angle = 2 * jnp.pi * labels / CLASSES + 5 * radius + 0.15 * jax.random.normal(noise_key, (count,))
    return radius[:, None] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1), labels


def logits(layers: Layers, x: jax.Array) -> jax.Array:
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def loss(layers: Layers, points: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits(layers, points)), labels[:, None], 1).mean()


@jax.jit
def train(key: jax.Array) -> Layers:
    def step(layers: Layers, key: jax.Array) -> tuple[Layers, None]:
        gradients = jax.grad(loss)(layers, *spirals(key, 192))
        return jax.tree.map(lambda x, gradient: x - 0.2 * gradient, layers, gradients), None

    data_key, *keys = jax.random.split(key, len(WIDTHS))
    shapes = zip(WIDTHS, WIDTHS[1:])
    layers = [
        (jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1])) for key, shape in zip(keys, shapes)
    ]
    return jax.lax.scan(step, layers, jax.random.split(data_key, STEPS))[0]


def main(path: str) -> None:
    layers = train(jax.random.key(0))

    def classify(points: jax.Array) -> dict[str, jax.Array]:
        return {"probabilities": jax.nn.softmax(logits(layers, points))}

    points, labels = spirals(jax.random.key(1), 900)
    print(f"accuracy {(classify(points)['probabilities'].argmax(1) == labels).mean():.3f}")
    # The weights become constants of the program, and one piece of code serves any number of points.
    (count,) = export.symbolic_shape("count")
    Path(path).write_bytes(program.from_function(classify, program.spec("float32", point=count, axis=2)).dumps())


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "spirals.ctnp")
