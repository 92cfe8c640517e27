"""Classify scikit-learn's handwritten digits with a small convolutional network, in Flax and Optax.

This is plain JAX code. To run it on Cotan: python -m cotan.compat examples/flax_digits.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

EPOCHS, BATCH, HELD_OUT = 20, 64, 389


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), rngs=rngs)
        self.hidden = nnx.Linear(4 * 4 * 32, 64, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.scores = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm(self.first(images)))
        x = nnx.avg_pool(nnx.relu(self.second(x)), (2, 2), strides=(2, 2))
        x = nnx.gelu(self.hidden(x.reshape(len(x), -1)))
        return self.scores(self.dropout(x))


@nnx.jit
def train_step(model: Classifier, optimiser: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> jax.Array:
    def loss_of(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimiser.update(model, grads)
    return loss


@nnx.jit
def accuracy(model: Classifier, images: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(model(images).argmax(axis=1) == labels)


def main() -> None:
    digits = load_digits()  # from the UCI Machine Learning Repository, by E. Alpaydin and C. Kaynak
    images, labels = digits.images[..., None].astype(np.float32) / 16, digits.target
    generator = np.random.default_rng(0)
    test, train = np.split(generator.permutation(len(labels)), [HELD_OUT])

    model = Classifier(nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(3e-3, EPOCHS * len(train) // BATCH)
    optimiser = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
    for epoch in range(1, EPOCHS + 1):
        for batch in generator.permutation(train).reshape(-1, BATCH):
            loss = train_step(model, optimiser, images[batch], labels[batch])
        if epoch % 5 == 0:
            print(f"epoch {epoch}: loss {loss:.4f}")
    model.eval()
    print(f"held-out accuracy: {accuracy(model, images[test], labels[test]):.3f}")


if __name__ == "__main__":
    main()
