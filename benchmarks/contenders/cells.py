"""The MindSpore model and optimizer that we and MindFormers both save."""

import mindspore as ms
import numpy as np

from benchmarks import workloads
from benchmarks.contenders.measuring import Contender


class Holder(ms.nn.Cell):
    def __init__(self, params):
        super().__init__(auto_prefix=False)
        for number, param in enumerate(params):
            self.insert_param_to_cell(f"p{number}", param)

    def construct(self):
        return None


def parameter(name, array):
    bits = ms.Tensor.from_numpy(np.ascontiguousarray(array).view(workloads.BITS[array.dtype.name]))
    return ms.Parameter(bits.view(getattr(ms, array.dtype.name)), name=name)


def cells(specs, params):
    """The model has one sub-cell for each layer, as a real one does."""
    layers, model = {}, Holder([])
    for spec, param in zip(specs, params, strict=True):
        layers.setdefault(None if spec.is_state else spec.layer, []).append(param)
    counter = ms.Parameter(ms.Tensor([0], ms.int32), name="global_step")
    optimizer = Holder([*layers.pop(None, []), counter])
    for layer, members in layers.items():
        model.insert_child_to_cell(f"layer{layer}", Holder(members))
    return model, optimizer


class MindSporeContender(Contender):
    def __init__(self, specs, folder):
        self.folder = folder
        self.params = [parameter(spec.name, workloads.values(spec, n)) for n, spec in enumerate(specs)]
        self.model, self.optimizer = cells(specs, self.params)

    def scramble(self):
        self.params[-1].asnumpy()[...] = 0

    def last_tensor(self):
        return self.params[-1].asnumpy().tobytes()
