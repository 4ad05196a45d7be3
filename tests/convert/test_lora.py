"""Adapters merged into their base on export."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindformers_ckpt import (
    Checkpointer,
    Conversion,
    InvalidArgumentError,
    MismatchError,
    Rule,
    export_hf,
    load_hf_checkpoint,
    mark_fused,
    offline,
)
from mindformers_ckpt.convert import lora
from tests.convert.folders import QKV, K, Q, V, arrays, assert_same, imported, llama_weights, save, write_folder
from tests.support.tensors import parameter, unique

LORA_A, LORA_B = (QKV.replace("weight", name) for name in ("lora_a", "lora_b"))
ADAPTER = {LORA_A: unique("a", (2, 16)) % 7, LORA_B: unique("b", (24, 2)) % 11}
DELTA = 4 * ADAPTER[LORA_B] @ ADAPTER[LORA_A]  # alpha 8, rank 2


def merged(hf):
    return imported(hf) | {QKV: imported(hf)[QKV] + DELTA}


def test_a_full_checkpoint(hf, root, out, monkeypatch):
    monkeypatch.setattr(lora, "SLAB_ELEMENTS", 5)
    save(root, imported(hf) | ADAPTER)
    with pytest.raises(MismatchError, match=r"lora_b.*pass merge_lora"):
        export_hf(root, out, config_from=hf)
    for alpha in (None, 0, float("nan"), "much"):
        with pytest.raises(InvalidArgumentError, match="lora_alpha"):
            export_hf(root, out, config_from=hf, merge_lora=True, lora_alpha=alpha)
    assert_same(imported(export_hf(root, out, config_from=hf, merge_lora=True, lora_alpha=8)), merged(hf))


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_trainable_only_step_on_a_hugging_face_base(hf, root, out, is_marked):
    frozen = {name: parameter(value * 0, name, trainable=False) for name, value in imported(hf).items()}
    adapter = {name: parameter(value, name) for name, value in ADAPTER.items()}
    for param in (frozen[QKV], adapter[LORA_B]) * is_marked:
        mark_fused(param, (16, 4, 4), 1)
    load_hf_checkpoint(hf, frozen)
    with Checkpointer(root, base=hf) as ckpt:
        ckpt.save(1, frozen | adapter, trainable_only=True, extra={"lora_config": {"lora_rank": 2, "lora_alpha": 8}})
    moved = hf.rename(hf.with_name("moved"))
    with pytest.raises(MismatchError, match="pass `base`"):
        export_hf(root, out, config_from=moved, merge_lora=True)
    export_hf(root, out, config_from=moved, merge_lora=True, base=moved)
    if is_marked:
        original = llama_weights()
        deltas = zip((Q, K, V), np.split(DELTA, [16, 20]), strict=True)
        assert_same(arrays(out), original | {name: original[name] + delta for name, delta in deltas})
    else:
        assert_same(imported(out), merged(moved))


def test_an_adapter_as_mindformers_saves_it(hf, tmp_path, out):
    (step := tmp_path / "iteration_00000005").mkdir()
    save_file(ADAPTER, step / "checkpoint-model-0000000-0000001.safetensors")
    with pytest.raises(MismatchError, match="as `base`"):
        export_hf(step, out, config_from=hf, merge_lora=True, lora_alpha=8)
    record = {"base_load_path": str(hf), "lora_config": {"lora_rank": 2, "lora_alpha": 8}}
    (step / "mindformers_adapter_config.json").write_text(json.dumps(record))
    assert_same(imported(export_hf(step, out, config_from=hf, merge_lora=True)), merged(hf))

    assert offline.list_steps(step).steps[0].trainable_only
    with pytest.raises(InvalidArgumentError, match="with_base"):
        offline.reshard(step, tmp_path / "whole")
    offline.reshard(step, tmp_path / "whole", with_base=True)
    assert_same(
        imported(export_hf(tmp_path / "whole", tmp_path / "again", config_from=hf, merge_lora=True)), merged(hf)
    )


def test_a_merge_that_overflows_is_refused(hf, root, out):
    save(root, {name: value.astype("f2") for name, value in (imported(hf) | ADAPTER).items()})
    with pytest.raises(MismatchError, match=f"'{QKV}' has values that are too large for float16"):
        export_hf(root, out, config_from=hf, merge_lora=True, lora_alpha=1e5)


def test_adapters_of_stacked_experts(tmp_path, root, out):
    weights = {
        "w": unique("w", (3, 5, 4)),
        "w_lora_a": unique("a", (3, 5, 2)) % 5,
        "w_lora_b": unique("b", (3, 2, 4)) % 7,
    }
    rules = Conversion(rules=[Rule("w", "e.{expert}", transpose=True)])
    origin = write_folder(tmp_path / "origin", {}, {"num_experts": 3})
    export_hf(save(root, weights), out, config_from=origin, rules=rules, merge_lora=True, lora_alpha=1)
    whole = weights["w"] + np.einsum("ehr,erf->ehf", weights["w_lora_a"], weights["w_lora_b"]) / 2
    assert_same(arrays(out), {f"e.{expert}": whole[expert].T for expert in range(3)})


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (dict, "no LoRA adapters"),
        (lambda: {LORA_A: ADAPTER[LORA_A]}, f"lacks '{LORA_B}'"),
        (lambda: ADAPTER | {LORA_A: ADAPTER[LORA_A][:1]}, "times"),
        (lambda: ADAPTER | {LORA_B: mark_fused(parameter(ADAPTER[LORA_B], LORA_B), (16, 4, 4), 1)}, "mark_fused"),
    ],
)
def test_adapters_that_do_not_fit_are_named(hf, root, out, adapter, message):
    with pytest.raises(MismatchError, match=message):
        export_hf(save(root, imported(hf) | adapter()), out, config_from=hf, merge_lora=True, lora_alpha=8)
