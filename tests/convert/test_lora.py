"""Adapters merged into their base on export."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindformers_ckpt import (
    Checkpointer,
    Conversion,
    InvalidArgumentError,
    MismatchError,
    Rule,
    UnsupportedFormatError,
    export_hf,
    load_checkpoint,
    load_hf_checkpoint,
    locate,
    mark_fused,
    offline,
)
from mindformers_ckpt.convert.adapters import lora
from mindformers_ckpt.formats.mindformers.fingerprint import base_fingerprint
from tests.convert.folders import (
    EMBEDDING,
    HEAD,
    LLAMA,
    QKV,
    K,
    Q,
    V,
    arrays,
    assert_same,
    imported,
    llama_weights,
    run,
    save,
    write_folder,
)
from tests.support.environments import mindformers_path
from tests.support.oracle import unique
from tests.support.tensors import parameter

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


def test_the_scale_stays_with_the_adapters_that_were_trained_for_it(hf, tmp_path, root, out):
    save(root, imported(hf) | ADAPTER, extra={"lora_config": {"lora_alpha": 8}})
    for name, exclude in {"same": (), "new": "*lora*"}.items():
        model = {name: parameter(value, name) for name, value in (imported(hf) | ADAPTER).items()}
        load_checkpoint(root, model, weights_only=True, exclude=exclude)
        save(tmp_path / name, model)
    with pytest.raises(InvalidArgumentError, match="pass lora_alpha"):
        export_hf(tmp_path / "new", out, config_from=hf, merge_lora=True)
    assert_same(imported(export_hf(tmp_path / "same", out, config_from=hf, merge_lora=True)), merged(hf))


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


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("is_folder", [False, True])
def test_a_copy_of_an_adapter_of_mindformers_has_its_base(hf, tmp_path, out, is_folder, is_moved):
    base = shutil.copytree(hf, tmp_path / "base") if is_folder else save(tmp_path / "base", imported(hf))
    (step := tmp_path / "run" / "iteration_00000005").mkdir(parents=True)
    save_file(ADAPTER, step / "checkpoint-model-0000000-0000001.safetensors")
    record = {"base_load_path": str(base), "base_fingerprint": base_fingerprint(locate(base))}
    (step / "mindformers_adapter_config.json").write_text(json.dumps(record))
    if is_moved:
        base = base.rename(tmp_path / "moved")
        with pytest.raises(MismatchError, match="pass `base`"):
            offline.copy(step, tmp_path / "first")
    offline.copy(step, tmp_path / "first", base=base if is_moved else None)
    shutil.rmtree(base)
    offline.copy(tmp_path / "first", tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    assert_same(
        imported(export_hf(tmp_path / "second", out, config_from=hf, merge_lora=True, lora_alpha=8)), merged(hf)
    )


def test_adapters_whose_factors_differ_are_averaged_once_merged(hf, tmp_path, root, out):
    """Changing the sign of both factors leaves the model as it is, yet the mean of each factor is then zero."""
    with Checkpointer(root) as ckpt:
        for step, (a, b) in enumerate([(-1, -1), (1, 1), (1, 3)], 1):
            factors = {LORA_A: a * ADAPTER[LORA_A], LORA_B: b * ADAPTER[LORA_B]}
            ckpt.save(step, imported(hf) | factors, extra={"lora_config": {"lora_alpha": 8}})
    with pytest.raises(MismatchError, match=r"100%.*merge_lora"):
        offline.average(root, out, steps=[1, 2])
    folders = [export_hf(step, tmp_path / step.name, config_from=hf, merge_lora=True) for step in root.glob("it*[12]")]
    offline.average(root, out, steps=folders)
    assert_same(imported(export_hf(out, tmp_path / "mean", config_from=hf)), merged(hf))

    offline.average(root, tmp_path / "one a", steps=[2, 3])
    mean = imported(export_hf(tmp_path / "one a", tmp_path / "exact", config_from=hf, merge_lora=True))
    assert_same(mean, imported(hf) | {QKV: imported(hf)[QKV] + 2 * DELTA})


@pytest.mark.slow
def test_a_base_that_has_moved_on_since_mindformers_saved_the_adapter(hf, tmp_path, root, out):
    save(root, imported(hf))
    (step := tmp_path / "iteration_00000005").mkdir()
    save_file(ADAPTER, step / "checkpoint-model-0000000-0000001.safetensors")
    script = (
        "import sys; from mindformers.checkpoint.utils import get_base_checkpoint_fingerprint as of; "
        "open('fingerprint', 'w').write(of(sys.argv[1]))"
    )
    environment = {**os.environ, "PYTHONPATH": str(mindformers_path("2.1.0")), "LOCAL_DEFAULT_PATH": str(tmp_path)}
    run([sys.executable, "-c", script, root], env=environment, cwd=tmp_path)
    record = {"base_load_path": str(root), "base_fingerprint": (tmp_path / "fingerprint").read_text()}
    (step / "mindformers_adapter_config.json").write_text(json.dumps(record))
    options = {"config_from": hf, "merge_lora": True, "lora_alpha": 8}
    assert_same(imported(export_hf(step, tmp_path / "first", **options)), merged(hf))

    with Checkpointer(root, overwrite=True) as ckpt:
        ckpt.save(2, {name: value + 1 for name, value in imported(hf).items()})
    with pytest.raises(MismatchError, match="have changed"):
        export_hf(step, out, **options)
    assert_same(imported(export_hf(step, out, base=root / "iteration_00000001", **options)), merged(hf))


@pytest.mark.parametrize(
    ("options", "given", "scale"),
    [
        ({"use_rslora": True, "r": 2}, None, 8 / 2**0.5),
        ({"use_rslora": True}, 3, 3 / 2**0.5),
        ({"alpha_pattern": {"linear_qkv": 32}}, 3, 16),
        ({"alpha_pattern": {r"layers\.\d+\..*qkv": 6, "linear_qkv": 32}}, None, 3),
        ({"r": 64, "rank_pattern": {"self_attention.linear_qkv": 2}}, None, 4),
        ({"peft_type": "LORA", "use_dora": False, "alpha_pattern": {}, "lora_dropout": 0.1, "new": None}, None, 4),
        ({"my_note": "first try"}, 8, 4),
    ],
)
def test_options_that_change_the_scale_are_honoured(hf, root, out, options, given, scale):
    save(root, imported(hf) | ADAPTER, extra={"lora_config": {"lora_alpha": 8, **options}})
    export_hf(root, out, config_from=hf, merge_lora=True, lora_alpha=given)
    expected = imported(hf)[QKV] + scale * ADAPTER[LORA_B] @ ADAPTER[LORA_A]
    np.testing.assert_allclose(imported(out)[QKV], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"use_dora": True}, MismatchError, "lacks .*lora_magnitude"),
        ({"fan_in_fan_out": True}, MismatchError, "fan_in_fan_out"),
        ({"alora_invocation_tokens": [5]}, UnsupportedFormatError, "alora"),
        ({"peft_type": "ADALORA"}, UnsupportedFormatError, "ADALORA"),
        ({"pet_type": "slora"}, UnsupportedFormatError, "slora"),
        ({"scaling": 2}, UnsupportedFormatError, "'scaling', whose effect"),
        ({"alpha_pattern": {"q_proj": 32}}, MismatchError, "matches no adapter"),
        ({"alpha_pattern": {"qkv": 32}}, MismatchError, "matches no adapter"),
        ({"alpha_pattern": {"(": 32}}, InvalidArgumentError, "regular expression"),
        ({"lora_rank": 4}, MismatchError, "has rank 2"),
        ({"use_rslora": "perhaps"}, InvalidArgumentError, "use_rslora"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(hf, root, out, options, kind, message):
    save(root, imported(hf) | ADAPTER, extra={"lora_config": {"lora_alpha": 8, **options}})
    with pytest.raises(kind, match=message):
        export_hf(root, out, config_from=hf, merge_lora=True)
    assert not out.exists()


def test_an_adapter_of_a_tied_embedding_does_not_reach_the_head(hf, tmp_path, root, out):
    tied = write_folder(tmp_path / "tied", {}, {**LLAMA, "tie_word_embeddings": True})
    weights = {name: value for name, value in imported(hf).items() if name != HEAD}
    weights[EMBEDDING.replace("weight", "lora_a")] = ADAPTER[LORA_A]
    weights[EMBEDDING.replace("weight", "lora_b")] = unique("b", (101, 2))
    with pytest.raises(MismatchError, match="would change both"):
        export_hf(save(root, weights), out, config_from=tied, merge_lora=True, lora_alpha=8)
    untie = Conversion(config={"tie_word_embeddings": False})
    exported = imported(export_hf(root, out, config_from=tied, merge_lora=True, lora_alpha=8, rules=untie))
    delta = 4 * unique("b", (101, 2)) @ ADAPTER[LORA_A]
    assert_same(exported, imported(hf) | {EMBEDDING: weights[EMBEDDING] + delta, HEAD: weights[EMBEDDING]})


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
