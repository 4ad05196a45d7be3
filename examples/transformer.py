"""A small causal transformer that is built one pipeline stage at a time."""

import zlib

import mindspore as ms
import numpy as np
from mindspore import nn, ops

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 32, 16, 32, 4, 4


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm((WIDTH,))
        self.qkv = nn.Dense(WIDTH, 3 * WIDTH)
        self.projection = nn.Dense(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm((WIDTH,))
        self.up = nn.Dense(WIDTH, 4 * WIDTH)
        self.down = nn.Dense(4 * WIDTH, WIDTH)
        self.mask = ms.Tensor(np.triu(np.full((LENGTH, LENGTH), -1e9, np.float32), 1))

    def construct(self, x):
        qkv = self.qkv(self.attention_norm(x)).reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS)
        query, key, value = qkv.transpose(2, 0, 3, 1, 4).unbind()
        attended = self.attend(ops.matmul(query, key.swapaxes(-1, -2)) * (WIDTH // HEADS) ** -0.5, value)
        x = x + self.projection(attended.transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))

    def attend(self, logits, value):
        return ops.matmul(ops.softmax(logits + self.mask), value)

    def mlp(self, x):
        return self.down(ops.relu(self.up(x)))


class Stage(nn.Cell):
    """Layers keep their numbers in the whole model, so a weight has the same name on every layout."""

    def __init__(self, index, count, block=Block):
        super().__init__()
        self.index, self.is_first, self.is_last = index, index == 0, index == count - 1
        if self.is_first:
            self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        own_layers = range(index * LAYERS // count, (index + 1) * LAYERS // count)
        self.layers = nn.CellDict({str(layer): block() for layer in own_layers})
        if self.is_last:
            self.final_norm = nn.LayerNorm((WIDTH,))
            self.head = nn.Dense(WIDTH, VOCABULARY)
        for path, param in self.parameters_and_names():
            param.name = path
            if param.requires_grad and not path.endswith(("gamma", "beta")):
                values = np.random.default_rng(zlib.crc32(path.encode())).normal(0, 0.1, param.shape)
                param.set_data(ms.Tensor(values, ms.float32))

    def construct(self, x, labels):
        """From token ids or activations, to activations or the loss."""
        if self.is_first:
            x = self.embedding(x)
        for layer in self.layers.values():
            x = layer(x)
        if self.is_last:
            return ops.cross_entropy(self.head(self.final_norm(x)).reshape(-1, VOCABULARY), labels.reshape(-1))
        return x


def batch(first_sample, size):
    """Runs of tokens that count up in steps of 1, 2 or 3, and the tokens that follow them."""
    sample = np.arange(first_sample, first_sample + size)[:, None]
    tokens = ((sample * 7 + (sample % 3 + 1) * np.arange(LENGTH + 1)) % VOCABULARY).astype(np.int32)
    return ms.Tensor(tokens[:, :-1].copy()), ms.Tensor(tokens[:, 1:].copy())
