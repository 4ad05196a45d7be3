"""Jobs whose optimizer state MindSpore does not name `<kind>.<weight>`.

tests/data/format_1_own_names holds `old_job` on two ranks, once with each of `OLD_OPTIMIZERS`, as release 0.2.0 saved
it. That release also ran this module, which therefore uses nothing newer.
"""

import copy
import zlib

import mindspore as ms
import numpy as np
from mindspore import mint, nn

from mindformers_ckpt import renumber_layers
from tests.support.oracle import unique
from tests.support.tensors import sharded


class Layer(nn.Cell):
    def __init__(self, number, rank, ranks):
        super().__init__()
        mesh = (len(ranks),)
        self.weight = sharded(None, unique(f"w{number}", (5, 4)) / 2.0**17, mesh, (0, -1), ranks, rank)
        self.bias = sharded(None, unique(f"b{number}", (5,)) / 2.0**17, mesh, (0,), ranks, rank)


class Stage(nn.Cell):
    """MindSpore names these weights `0.weight` and so on, since the list is assigned before it is filled."""

    def __init__(self, numbers, rank, ranks, *, appends=True):
        super().__init__()
        layers = [Layer(number, rank, ranks) for number in numbers]
        self.layers = nn.CellList([] if appends else layers)
        for layer in layers if appends else ():
            self.layers.append(layer)


class TrainCell(nn.Cell):
    """With MindSpore's default `auto_prefix`, each assignment renames all that the child holds."""

    def __init__(self, network, optimizer):
        super().__init__()
        self.network, self.optimizer = network, optimizer


def state_of(optimizer):
    """Each Parameter that an optimizer has for one weight, with its attribute and that weight."""
    optimizer = optimizer.opt if isinstance(optimizer, nn.LARS) else optimizer
    tables = [(vars(optimizer), optimizer.parameters)]
    tables += [(group, group["params"]) for group in getattr(optimizer, "param_groups", ())]
    for table, weights in tables:
        for attribute, items in table.items():
            is_state = isinstance(items, list | tuple) and not attribute.startswith(("continuous", "lrs", "group_lr"))
            if is_state and len(set(map(id, items))) == len(weights) and isinstance(items[0], ms.Parameter):
                yield from ((attribute, one, w) for one, w in zip(items, weights, strict=True) if one is not w)


def expected(attribute, state, weight):
    """Values that tell the kind of state, its weight, and the place of each element in the whole weight."""
    values, kind = weight.asnumpy(), zlib.crc32(attribute.encode()) % 97
    return values + kind if state.shape == weight.shape else np.full(state.shape, kind, "f4")


def fill(optimizer):
    for attribute, state, weight in state_of(optimizer):
        state.set_data(ms.Tensor(expected(attribute, state, weight), state.dtype))


OLD_OPTIMIZERS = {
    "factored": nn.AdaFactor,
    "renumbered": nn.AdamWeightDecay,
    "amsgrad": lambda weights: mint.optim.AdamW(weights, amsgrad=True),
}


def old_job(kind, rank):
    if kind == "renumbered":  # too late for the optimizer, whose state has the same names on both stages
        stage = Stage([rank], rank, [rank], appends=False)
        optimizer = OLD_OPTIMIZERS[kind](stage.trainable_params())
        return [renumber_layers(stage, rank)], optimizer
    stage = nn.Cell()
    stage.w = sharded("w", unique("w", (4, 3)), (2,), (0, -1), (0, 1), rank)
    optimizer = OLD_OPTIMIZERS[kind](stage.trainable_params())
    stage.cloned, stage.copied = ms.ParameterTuple([stage.w]).clone("ema"), copy.deepcopy(stage.w)
    stage.copied.name = "copy.w"
    return [stage], optimizer


def parameters_of(stages, optimizer):
    return [param for cell in (*stages, optimizer) for param in cell.get_parameters() if param.dtype == ms.float32]


def old_values(param, rank):
    return unique(param.name, param.shape) + (rank if "w" in param.name or "bias" in param.name else 0)
