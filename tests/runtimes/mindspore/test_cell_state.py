"""What Cells and MindSpore's optimizers keep besides their Parameters."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

from mindformers_ckpt import Checkpointer, load_checkpoint


def round_trip(root, saved, fresh):
    with Checkpointer(root) as ckpt:
        ckpt.save(1, *saved)
        return ckpt.resume(*fresh)


class Scaled(nn.Dense):
    """Has extra state, and an attribute that a hook derives from its bias."""

    def __init__(self, count):
        super().__init__(2, 2)
        self.count = count
        self.derive()
        self.register_load_state_dict_post_hook(Scaled.derive)

    def derive(self, _=None):
        self.total = float(self.bias.asnumpy().sum())

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_a_cells_extra_state_and_hooks_are_honoured(root):
    saved, fresh = (nn.SequentialCell(nn.Dense(2, 2), Scaled(count)) for count in (7, 0))
    report = round_trip(root, [saved], [fresh])
    assert (fresh[1].count, fresh[1].total, report.missing, report.extra) == (7, saved[1].total, [], {})
    np.testing.assert_array_equal(fresh[1].weight.asnumpy(), saved[1].weight.asnumpy())


@pytest.mark.parametrize(
    ("dropout", "is_restored"), [(nn.Dropout(p=0.5), False), (nn.Dropout(p=0.0), True), (mint.nn.Dropout(0.5), True)]
)
def test_generators_count_as_restored_only_if_all_of_the_models_are(root, dropout, is_restored):
    model = nn.SequentialCell(nn.Dense(2, 2), dropout)
    assert round_trip(root, [model], [model]).rng_restored is is_restored


class Shadowing(nn.Optimizer):
    """Updates wide copies that are plain tensors in a list."""

    def __init__(self, weights):
        super().__init__(0.1, weights)
        self._exact = [ms.Tensor(weight.asnumpy().astype("f4")) for weight in self.parameters]

    def update(self):
        for number, weight in enumerate(self.parameters):
            self._exact[number] = ms.Tensor(self._exact[number].asnumpy() + np.float32(1e-4))
            weight.set_data(ms.Tensor(self._exact[number].asnumpy().astype("f2")))
        return [one.asnumpy().tolist() for one in self._exact]


def shadowed():
    model = nn.Dense(4, 4, dtype=ms.float16)
    return model, Shadowing(model.trainable_params())


def test_an_optimizers_private_copies_are_saved(root):
    saved, fresh = shadowed(), shadowed()
    saved[1].update()
    round_trip(root, saved, fresh)
    assert fresh[1].update() == saved[1].update()


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_load_of_weights_alone_reaches_such_copies(root, is_passed):
    saved, (model, optimizer) = shadowed(), shadowed()
    with Checkpointer(root) as ckpt:
        ckpt.save(1, saved[0])
    load_checkpoint(root, model, optimizer if is_passed else None, weights_only=True)
    assert optimizer.update() == saved[1].update()
