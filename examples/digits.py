"""Train a small CNN on scikit-learn's digits, with NumPy and cpukernels alone.

    python examples/digits.py

Each layer is one `ck.vjp`. The backward pass calls their pullbacks in the opposite order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import cpukernels as ck

Array = NDArray[Any]
SHAPES = (16, 1, 3, 3), (16,), (32, 16, 3, 3), (32,), (10, 4 * 4 * 32), (10,)


@ck.fuse
def adam(weight: Array, mean: Array, square: Array, gradient: Array, rate: float) -> Any:
    """One step, in one pass over memory."""
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    return weight - rate * mean / (np.sqrt(square) + 1e-8), mean, square


def network(weights: list[Array], images: Array) -> tuple[Array, Any]:
    """The logits, and the function from their gradient to those of the weights."""
    w1, b1, w2, b2, w3, b3 = weights
    layer = {"padding": 1, "channels_last": True, "activation": "relu"}
    x, first = ck.vjp(ck.conv2d, images, w1, b1, **layer, wrt=(1, 2))
    x, second = ck.vjp(ck.conv2d, x, w2, b2, **layer)
    pooled, pool = ck.vjp(ck.max_pool2d, x, 2, channels_last=True)
    logits, head = ck.vjp(ck.linear, pooled.reshape(len(x), -1), w3, b3)

    def backward(dlogits: Array) -> list[Array]:
        dx, dw3, db3 = head(dlogits)
        dx, _ = pool(dx.reshape(pooled.shape))
        dx, dw2, db2 = second(dx)
        return [*first(dx), dw2, db2, dw3, db3]

    return logits, backward


def train(epochs: int = 10, batch: int = 50) -> float:
    """Give the share of 297 unseen digits that it gets right."""
    rng, digits = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(digits.target))
    images, labels = (digits.images[order, ..., None] / 16).astype(np.float32), digits.target[order]
    weights = [rng.standard_normal(x, np.float32) * 0.1 * (len(x) > 1) for x in SHAPES]
    states, step = [(x, np.zeros_like(x), np.zeros_like(x)) for x in weights], 0
    for epoch in range(epochs):
        for rows in rng.permutation(1500).reshape(-1, batch):
            logits, backward = network(weights, images[rows])
            loss, pullback = ck.vjp(ck.cross_entropy, logits, labels[rows])
            step += 1
            rate = 0.005 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
            for state, gradient in zip(states, backward(pullback(1.0)[0]), strict=True):
                adam(*state, gradient, rate, out=state)
        right = np.mean(ck.argmax(network(weights, images[1500:])[0], 1) == labels[1500:])
        print(f"epoch {epoch + 1}: loss {loss:.3f}, {right:.1%} of unseen digits right")
    return float(right)


if __name__ == "__main__":
    train()
