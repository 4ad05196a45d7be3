"""`weights=` loads and exports a copy of the weights from `extra`, and `differing_copies` chooses among ranks."""

import sys

import mindspore as ms
import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, MismatchError, export_hf, load_checkpoint, mark_sharded
from tests.convert.folders import EMBEDDING, assert_same, imported, run, save, stored
from tests.support.ranks import run_ranks


def test_an_average_of_shards_loads_on_another_layout(root):
    whole = np.arange(12, dtype="float32").reshape(6, 2)

    def job(group):
        weight = ms.Parameter(whole[3 * group.rank : 3 * group.rank + 3], name="weight")
        mark_sharded(weight, global_shape=(6, 2), mesh_shape=(2,), tensor_map=(0, -1))
        ema = ms.ParameterTuple([weight]).clone("ema", init="same")
        ema[0].set_data(weight + 100)
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, {"weight": weight, "frozen": np.ones(2, "float32")}, extra={"ema": ema})

    run_ranks(2, job)
    load_checkpoint(root, model := {"weight": whole * 0, "frozen": np.zeros(2, "float32")}, weights="ema")
    assert_same(model, {"weight": whole + 100, "frozen": np.ones(2, "float32")})
    with pytest.raises(MismatchError, match=r"no copy of its weights in extra\['swa'\]\. It has 'ema'"):
        load_checkpoint(root, model, weights="swa")


def test_an_average_under_mindformers_names_is_exported_from_a_shell(hf, root, out):
    average = imported(hf)
    model = {name: ms.Parameter(weight + 1, name=name) for name, weight in average.items()}
    save(root, model, extra={"ema": {f"ema.{name}": ms.Parameter(weight) for name, weight in average.items()}})
    run([sys.executable, "-m", "mindformers_ckpt.cli", "export-hf", root, out, "--config-from", hf, "--weights", "ema"])
    assert_same(stored(out), stored(hf))


@pytest.mark.parametrize(
    ("ema", "problem"),
    [
        ({"other": np.ones(4)}, "not named after any weight"),
        ({"slow": {"weight": np.ones(4)}, "fast": {"weight": np.ones(4)}}, "two copies of 'weight'"),
        ([np.ones(4)], "no copy of its weights"),
    ],
)
def test_what_is_not_one_copy_of_the_weights_is_refused(root, ema, problem):
    save(root, model := {"weight": np.zeros(4)}, extra={"ema": ema})
    with pytest.raises(MismatchError, match=problem):
        load_checkpoint(root, model, weights="ema")


def test_an_export_of_copies_that_differ_takes_the_first_if_asked(hf, root, out, caplog):
    def job(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, weights | {EMBEDDING: weights[EMBEDDING] + group.rank})

    weights = imported(hf)
    run_ranks(2, job)
    with pytest.raises(MismatchError, match='pass differing_copies="first"'):
        export_hf(root, out, config_from=hf)
    assert_same(stored(export_hf(root, out, config_from=hf, differing_copies="first")), stored(hf))
    assert f"{EMBEDDING!r} differ between ranks, so the first is exported" in caplog.text
