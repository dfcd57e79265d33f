"""Network layers as records that share a borrowed buffer. One is forgotten, and debug mode names its line."""

import logging
from dataclasses import dataclass

import numpy as np
from portable import build

import devmem

WIDTH = 64
dense = build(
    "dense",
    """KERNEL void dense(GLOBAL const float *w, GLOBAL const float *bias, GLOBAL const float *x,
                         GLOBAL float *y, int width) {
        if (INDEX >= width) return;
        float sum = bias[INDEX];
        for (int i = 0; i < width; i++) sum += w[INDEX * width + i] * x[i];
        y[INDEX] = tanh(sum);
    }""",
)


@dataclass(frozen=True)
class Layer(devmem.Record):
    weights: devmem.Buffer[np.float32]
    bias: devmem.Borrowed[devmem.Buffer[np.float32]]  # Shared by all layers, and closed by none.

    def __call__(self, x):
        y = devmem.alloc(WIDTH, np.float32)
        dense(WIDTH, self.weights.data, self.bias.data, x.data, y.data, np.int32(WIDTH))
        return y


@devmem.scoped
def forward(layers, host):
    x = devmem.to_device(host)
    for layer in layers:
        x = layer(x)
    return x.get()


logging.basicConfig(format="%(name)s: %(message)s")
rng = np.random.default_rng(0)
weights = rng.normal(0, 0.1, (3, WIDTH, WIDTH)).astype(np.float32)
offsets, expected = rng.random((2, WIDTH), np.float32)

with devmem.debug(), devmem.to_device(offsets) as bias:
    first, second = (Layer(devmem.to_device(each), bias) for each in weights[:2])
    forgotten = Layer(devmem.to_device(weights[2], label="third layer"), bias)
    with first, second:
        result = forward([first, second, forgotten], expected)
    del forgotten  # Its finalizer reclaims the weights, and leaves the bias alone.
    assert not bias.closed

for each in weights:
    expected = np.tanh(each @ expected + offsets)
assert np.allclose(result, expected, atol=1e-4)
print(devmem.snapshot())
