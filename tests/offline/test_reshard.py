import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from mindformers_ckpt import (
    Checkpointer,
    DamagedCheckpointError,
    InvalidArgumentError,
    MismatchError,
    mark_fused,
    mark_padded,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.offline import LayoutRule, TargetLayout
from tests.convert.folders import HEAD, LLAMA, assert_same, imported, llama_weights, run, write_folder
from tests.offline.jobs import (
    DATA,
    FOREIGN,
    QKV,
    assert_holds,
    everything,
    file_in,
    flip,
    model,
    save_on_four_ranks,
    save_whole,
)
from tests.support.environments import mindformers_path
from tests.support.oracle import oracle_slice, unique
from tests.support.processes import environment
from tests.support.ranks import run_ranks
from tests.support.steps import folder
from tests.support.tensors import parameter, raw_bytes, sharded

WHOLES = model()[0] | model()[1]


def rank_file(root, rank, kind="model"):
    return load_file(file_in(root, f"*{kind}-{rank:07d}-*"))


@pytest.mark.usefixtures("any_batch_size")
def test_a_merged_checkpoint_is_plain_safetensors_and_resumes(saved, out):
    offline.reshard(saved, out)
    for name, whole in (rank_file(out, 0) | rank_file(out, 0, "opt")).items():
        np.testing.assert_array_equal(whole, WHOLES[name], strict=True)
    weights, moments = ({name: np.zeros_like(whole) for name, whole in part.items()} for part in model())
    with Checkpointer(out, keep_last=1) as ckpt:
        report = ckpt.resume(weights, moments)
        ckpt.save(8, weights, moments)
    assert (report.step, report.consumed_samples, report.extra) == (7, 60, {"run": "x"})
    assert_holds(out, WHOLES)
    assert not folder(out, 7).exists()


def test_each_rank_gets_the_piece_that_mindformers_would_give_it(saved, out):
    done = offline.reshard(saved, out, layout=TargetLayout(pp=2, fsdp=2, tp=2, ep=2, interleave=2))
    assert [stage.layers["decoder.layers"] for stage in done.layout.stages] == [[0, 2], [1, 3]]
    cuts = {
        QKV: (0, ((0, 1), -1)),
        "embedding.word_embeddings.weight": (0, ((0, 1), -1)),
        "decoder.layers.1.self_attention.linear_proj.weight": (1, (1, 0)),
        "decoder.layers.2.mlp.experts.weight1": (0, ((0, 1), -1, -1)),
        "output_layer.weight": (1, ((0, 1), -1)),
    }
    for weight, (stage, tensor_map) in cuts.items():
        ranks = range(4 * stage, 4 * stage + 4)
        for rank in ranks:
            for kind, name in (("model", weight), ("opt", f"adam_m.{weight}")):
                expected = oracle_slice(WHOLES[name], (2, 2), tensor_map, ranks, rank)
                np.testing.assert_array_equal(rank_file(out, rank, kind)[name], expected, strict=True)
    files = [rank_file(out, rank) | rank_file(out, rank, "opt") for rank in range(8)]
    assert done.bytes_by_rank == [sum(piece.nbytes for piece in own.values()) for own in files]


@settings(max_examples=25)
@given(st.integers(1, 4), st.sampled_from([1, 2, 4]), st.integers(1, 3), st.none() | st.integers(-1, 0))
def test_any_layout_keeps_every_value(tmp_path_factory, pp, tp, fsdp, stated_dim):
    scratch = tmp_path_factory.mktemp("any")
    rules = () if stated_dim is None else (LayoutRule("*.weight*", {"fsdp": stated_dim, "tp": 0}),)
    offline.reshard(save_whole(scratch / "a", *model()), scratch / "b", layout=TargetLayout(pp, tp, fsdp, rules=rules))
    assert_holds(scratch / "b", WHOLES)
    assert offline.verify(scratch / "b").ok


@pytest.mark.parametrize("name", FOREIGN)
def test_a_mindformers_checkpoint_keeps_its_values_and_its_progress(name, out):
    offline.reshard(DATA / name, out, layout=TargetLayout(fsdp=2))
    assert_holds(out, everything(DATA / name))
    before, after = (json.loads((folder(root, 100) / "common.json").read_text()) for root in (DATA / name, out))
    assert after == {key: value for key, value in before.items() if key != "consumed_samples"}
    assert open_checkpoint(out).consumed_samples == 800


def test_rules_and_stated_layers(saved, out):
    rules = LayoutRule("output_layer.*", stage=0), LayoutRule("*linear_qkv*", {"tp": 1}), LayoutRule("*_proj*", {})
    done = offline.reshard(saved, out, layout=TargetLayout(pp=2, tp=2, layers_per_stage=("0-1,3", 2), rules=rules))
    assert [(stage.layers["decoder.layers"], len(stage.modules)) for stage in done.layout.stages] == [
        ([0, 1, 3], 2),
        ([2], 0),
    ]
    reader = open_checkpoint(out)
    assert reader.fragments(QKV) == reader.fragments(f"adam_m.{QKV}") == (1, 2)
    assert reader.fragments(QKV.replace("qkv", "proj")) == (1, 1)


@pytest.mark.parametrize(
    ("layout", "problem"),
    [
        (TargetLayout(pp=5), "4 layers are too few"),
        (TargetLayout(tp=3), "tp=3 does not divide 'decoder.layers.0.self_attention.linear_proj.weight'"),
        (TargetLayout(fsdp=8, ep=8), "ep=8 does not divide"),
        (TargetLayout(pp=2, layers_per_stage=("0", "1-2")), "names layers 0-2, but the checkpoint has 0-3"),
        (TargetLayout(rules=(LayoutRule("qkv", {}),)), "the rule for 'qkv' matches no weight"),
        (TargetLayout(rules=(LayoutRule("*norm*", {"tp": 1}),)), "but its shape is"),
    ],
)
def test_a_dry_run_says_why_a_layout_does_not_fit(saved, out, layout, problem):
    assert problem in offline.reshard(saved, layout=layout, dry_run=True).problems[0]
    with pytest.raises(MismatchError, match=problem):
        offline.reshard(saved, out, layout=layout)
    assert not out.exists()


def test_only_a_rule_cuts_unevenly(saved):
    (default,) = offline.reshard(saved, layout=TargetLayout(fsdp=3), dry_run=True).notes
    assert "leaves them uncut" in default
    layout = TargetLayout(fsdp=3, rules=(LayoutRule("*.weight*", {"fsdp": 0}),))
    (stated,) = offline.reshard(saved, layout=layout, dry_run=True).notes
    assert "stock MindFormers cannot read" in stated


def test_dropping_casting_and_renaming(root, out):
    kept = {"mlp.expert_bias": np.full(2, 1.001, np.float32), "ids": np.arange(3)}
    save_whole(
        root, {"model.w": np.full(4, 1.001, np.float32), "x": np.ones(1)} | kept, {"m.model.w": np.ones(4, np.float32)}
    )
    offline.reshard(root, out / "a", dtype="bf16", rename={"model": "net"}, exclude="x")
    assert_holds(out / "a", {"net.w": np.ones(4, ml_dtypes.bfloat16), "m.net.w": np.ones(4, np.float32)} | kept)
    offline.reshard(root, out / "b", weights_only=True)
    assert not open_checkpoint(out / "b").has_optimizer
    for rename, message in (({"x": "ids"}, "turns both"), ({"x": "__metadata__"}, "cannot be the name")):
        with pytest.raises(InvalidArgumentError, match=message):
            offline.reshard(root, out / "c", rename=rename)


def test_a_cast_that_overflows_is_refused(root, out):
    with pytest.raises(MismatchError, match="too large for float16"):
        offline.reshard(save_whole(root, {"w": np.array([1e6], np.float32)}), out, dtype="fp16")
    assert not out.exists()


def test_copies_that_differ_are_refused_by_name_until_left_out(root, out):
    def own(rank):
        return {"bias": np.full(2, rank, np.float32), "mlp.tokens_per_expert": np.full(2, rank + 5, np.float32)}

    save_on_four_ranks(root, own=own, extra=lambda rank: {"loader": rank, "run": "x"})
    with pytest.raises(MismatchError, match=r"of 'bias' differ .* of 'extra\.loader' differ"):
        offline.reshard(root, out)
    offline.reshard(root, out, exclude=["bias", "extra.loader"])
    assert_holds(out, WHOLES | {"mlp.tokens_per_expert": np.full(2, 5, np.float32)})
    assert open_checkpoint(out).extra == {"run": "x"}


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_a_tensor_that_is_fused_per_rank_is_fused_for_the_new_ranks(root, out, tp):
    q, k, v = unique("q", (8, 4)), unique("k", (2, 4)), unique("v", (2, 4))

    def local(rank, size):
        kv = slice(None) if size == 1 else slice(rank * 2 // size, rank * 2 // size + 1)
        return np.concatenate([np.split(q, size)[rank], k[kv], v[kv]])

    def param(group, factor=1):
        whole = np.concatenate([local(rank, group.size) for rank in range(group.size)]) * factor
        cut = sharded(QKV, whole, (group.size,), (0, -1), range(group.size), group.rank)
        return mark_fused(cut, (8, 2, 2), group.size, heads=(8, 2, 2))

    def save(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(7, {QKV: param(group)})

    def resume(group):
        with Checkpointer(out, group=group) as ckpt:
            ckpt.resume({QKV: (fresh := param(group, 0))})
        assert raw_bytes(fresh) == local(group.rank, group.size).tobytes()

    run_ranks(2, save)
    offline.reshard(root, out, layout=TargetLayout(tp=tp))
    for rank in range(tp):
        np.testing.assert_array_equal(rank_file(out, rank)[QKV], local(rank, tp))
    run_ranks(4, resume)
    assert offline.diff(root, out).same
    assert (
        "cannot be shared among 3 ranks" in offline.reshard(root, layout=TargetLayout(tp=3), dry_run=True).problems[0]
    )


def test_padding_stays_known(root, out):
    whole = unique("e", (12, 2))
    save_whole(root, {"output_layer.weight": mark_padded(parameter(whole, "output_layer.weight"), 10)})
    offline.reshard(root, out, layout=TargetLayout(tp=4))
    assert_holds(out, {"output_layer.weight": whole[:10]})
    np.testing.assert_array_equal(rank_file(out, 3)["output_layer.weight"], whole[9:])


def test_the_random_state_survives_only_on_the_same_layout(root, out):
    save_whole(root, *model())
    offline.reshard(root, out / "same")
    offline.reshard(root, out / "other", layout=TargetLayout(fsdp=2))
    assert open_checkpoint(out / "same").random_state_blob(0) == open_checkpoint(root).random_state_blob(0) is not None
    assert open_checkpoint(out / "other").random_state_blob(0) is None


def test_a_trainable_only_step_stays_one_or_takes_its_base_in(root, out, tmp_path):
    frozen, adapter = unique("w", (4,)), unique("a", (4,))
    with Checkpointer(root, base=save_whole(tmp_path / "base", {"w": frozen})) as ckpt:
        ckpt.save(7, {"w": frozen, "a": parameter(adapter, "a")}, trainable_only=True)
    offline.reshard(root, out / "alone", layout=TargetLayout(fsdp=2))
    assert_holds(out / "alone", {"a": adapter})
    offline.reshard(out / "alone", out / "whole", with_base=True)
    assert_holds(out / "whole", {"w": frozen, "a": adapter})
    assert offline.inspect(out / "whole").base is None
    assert offline.diff(root, out / "whole", with_base=True).same


def test_damage_is_never_given_fresh_checksums(saved, out):
    flip(file_in(saved, "*opt-0000003*"))
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        offline.reshard(saved, out)
    assert [path.name for path in out.parent.iterdir()] == [saved.name]


def test_a_hugging_face_folder_goes_in_and_comes_out_again(tmp_path, out):
    hf = write_folder(tmp_path / "hf", llama_weights(), shards=2)
    offline.import_hf(hf, out, layout=TargetLayout(tp=2, fsdp=2))
    assert_holds(out, imported(hf))
    assert offline.diff(hf, out).same and offline.verify(hf).ok
    assert offline.list_steps(hf).resume.format == offline.inspect(hf).format == "huggingface"
    assert offline.diff(hf, offline.export_hf(out, tmp_path / "back", config_from=hf)).same
    with pytest.raises(InvalidArgumentError, match="not a Hugging Face folder"):
        offline.import_hf(out, tmp_path / "again")


@pytest.mark.parametrize("pp", [1, 2])
def test_a_tied_head_is_stored_only_for_a_last_stage_of_its_own(tmp_path, out, pp):
    weights = {name: weight for name, weight in llama_weights().items() if name != "lm_head.weight"}
    weights |= {name.replace(".0.", ".1."): weight for name, weight in weights.items()}
    hf = write_folder(tmp_path / "hf", weights, LLAMA | {"tie_word_embeddings": True, "num_hidden_layers": 2})
    offline.import_hf(hf, out, layout=TargetLayout(pp=pp))
    assert (HEAD in open_checkpoint(out).tensors) == (pp > 1)
    assert offline.diff(hf, out).same
    assert offline.diff(hf, offline.export_hf(out, tmp_path / "back", config_from=hf)).same


@pytest.mark.slow
def test_stock_mindformers_reads_the_result(saved, tmp_path):
    layouts = {
        "merged": TargetLayout(),
        "cut": TargetLayout(pp=2, fsdp=2, tp=2, ep=4),
        "odd": TargetLayout(pp=3, fsdp=3),
    }
    for name, layout in layouts.items():
        offline.reshard(saved, tmp_path / name, layout=layout)
    env = environment(PYTHONPATH=str(mindformers_path("2.1.0")), LOCAL_DEFAULT_PATH=str(tmp_path / "logs"))
    run([sys.executable, Path(__file__).with_name("stock_reader.py"), *layouts], cwd=tmp_path, env=env)
    for name in layouts:
        assert_same(dict(np.load(tmp_path / f"{name}.npz")), WHOLES)
