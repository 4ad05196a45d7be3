"""SmolLM2 in MindSpore, as someone would port it: with Hugging Face's names, in two stages, and LoRA on Q and V."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

LAYERS, HIDDEN, WIDTH, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 30, 576, 1536, 9, 3, 64, 49152
RANK, ALPHA = 4, 8


def frozen(*shape):
    return ms.Parameter(np.zeros(shape, "float32"), requires_grad=False)


class Linear(nn.Cell):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.is_adapted = frozen(outputs, inputs), False

    def add_lora(self, random):
        outputs, inputs = self.weight.shape
        self.lora_A = ms.Parameter(random.normal(0, 0.05, (RANK, inputs)).astype("float32"))
        self.lora_B = ms.Parameter(np.zeros((outputs, RANK), "float32"))
        self.is_adapted = True

    def construct(self, x):
        y = ops.dense(x, self.weight)
        return y + ops.dense(ops.dense(x, self.lora_A), self.lora_B) * (ALPHA / RANK) if self.is_adapted else y


class Norm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = frozen(HIDDEN)

    def construct(self, x):
        return x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 1e-5) * self.weight


def group(**children):
    cell = nn.Cell()
    for name, child in children.items():
        setattr(cell, name, child)
    return cell


class Layer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(), Norm()
        widths = {"q": HIDDEN, "k": KV_HEADS * HEAD_DIM, "v": KV_HEADS * HEAD_DIM, "o": HIDDEN}
        self.self_attn = group(**{f"{part}_proj": Linear(HIDDEN, width) for part, width in widths.items()})
        self.mlp = group(
            gate_proj=Linear(HIDDEN, WIDTH), up_proj=Linear(HIDDEN, WIDTH), down_proj=Linear(WIDTH, HIDDEN)
        )

    def construct(self, x):
        attention, length, y = self.self_attn, x.shape[0], self.input_layernorm(x)
        q, k, v = (
            layer(y).reshape(length, -1, HEAD_DIM).swapaxes(0, 1)
            for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        k, v = (one[ms.Tensor(np.arange(HEADS) // (HEADS // KV_HEADS))] for one in (rotated(k), v))
        future = ms.Tensor(np.triu(np.full((length, length), -1e9, "float32"), 1))
        weights = ops.softmax(ops.bmm(rotated(q), k.swapaxes(1, 2)) / HEAD_DIM**0.5 + future)
        x = x + attention.o_proj(ops.bmm(weights, v).swapaxes(0, 1).reshape(length, HIDDEN))
        y = self.post_attention_layernorm(x)
        gate = self.mlp.gate_proj(y)
        return x + self.mlp.down_proj(gate * ops.sigmoid(gate) * self.mlp.up_proj(y))


def rotated(x):
    angles = np.tile(np.outer(np.arange(x.shape[1]), 1e5 ** (-np.arange(0, HEAD_DIM, 2) / HEAD_DIM)), 2)
    first, second = ops.chunk(x, 2, -1)
    return x * ms.Tensor(np.cos(angles), ms.float32) + ops.cat([-second, first], -1) * ms.Tensor(
        np.sin(angles), ms.float32
    )


class Stage(nn.Cell):
    def __init__(self, is_first):
        super().__init__()
        numbers = range(LAYERS // 2) if is_first else range(LAYERS // 2, LAYERS)
        edge = {"embed_tokens": Linear(HIDDEN, VOCABULARY)} if is_first else {"norm": Norm()}
        self.model = group(layers=group(**{str(number): Layer() for number in numbers}), **edge)
        self.is_first = is_first
        if not is_first:
            self.lm_head = Linear(HIDDEN, VOCABULARY)

    def add_lora(self, seed):
        random = np.random.default_rng(seed)
        for layer in self.model.layers.cells():
            layer.self_attn.q_proj.add_lora(random)
            layer.self_attn.v_proj.add_lora(random)
        self.update_parameters_name()

    def construct(self, x):
        x = self.model.embed_tokens.weight[x] if self.is_first else x
        for layer in self.model.layers.cells():
            x = layer(x)
        return x if self.is_first else self.lm_head(self.model.norm(x))


def two_stages():
    return [Stage(is_first=True), Stage(is_first=False)]


def add_lora(stages, seed):
    """Returns the optimizer of the adapters."""
    for stage in stages:
        stage.add_lora(seed)
    return nn.Adam([param for stage in stages for param in stage.trainable_params()], 2e-3)


def logits(stages, tokens):
    return stages[1](stages[0](ms.Tensor(tokens)))


def train_step(stages, optimizer, tokens):
    def loss():
        return ops.cross_entropy(logits(stages, tokens[:-1]), ms.Tensor(tokens[1:], ms.int32))

    optimizer(ms.grad(loss, None, optimizer.parameters)())
