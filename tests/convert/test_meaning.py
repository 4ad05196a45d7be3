"""Nothing that changes what the weights mean is dropped: duplicates that differ, new names, another model's config."""

import ml_dtypes
import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    Conversion,
    DamagedCheckpointError,
    MismatchError,
    Rule,
    UnsupportedFormatError,
    export_hf,
    load_checkpoint,
    load_hf_checkpoint,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from tests.convert.folders import (
    EMBEDDING,
    HEAD,
    LLAMA,
    QKV,
    arrays,
    assert_same,
    config_of,
    imported,
    llama_weights,
    save,
    stored,
    write_folder,
)
from tests.support.oracle import unique
from tests.support.ranks import raises_everywhere
from tests.support.tensors import parameter

TIED = {**LLAMA, "tie_word_embeddings": True}
AS_STORED = Conversion(family="none", keep="*")
TOY = {"model.a.weight": unique("a", (2, 3)), "model.b.weight": unique("b", (2, 3)) + 50}


@pytest.fixture
def toy(tmp_path):
    return write_folder(tmp_path / "toy", TOY, {"model_type": "toy"})


def blank(weights, rename=str):
    return {rename(name): parameter(value * 0, rename(name)) for name, value in weights.items()}


def test_a_head_that_differs_in_one_element_is_refused_at_every_entry_point(tmp_path, root, out):
    head = llama_weights()["model.embed_tokens.weight"].copy()
    head[-1, -1] += 1
    folder = write_folder(tmp_path / "hf", llama_weights() | {"lm_head.weight": head}, TIED)
    model = {EMBEDDING: np.zeros((101, 16), "f4")}
    handler = CallbackHandler([CheckpointCallback(root, load_path=folder, no_load_optim=True)], model=[model])
    for load in (
        lambda: offline.import_hf(folder, out),
        lambda: Checkpointer(root, base=folder),
        lambda: handler.on_train_begin(None, TrainerState(max_steps=1)),
    ):
        with pytest.raises(MismatchError, match=r"'lm_head\.weight' repeats .* but they differ"):
            load()
    raises_everywhere(2, lambda group: load_hf_checkpoint(folder, model, group=group), MismatchError, "they differ")
    assert not model[EMBEDDING].any()

    assert HEAD not in imported(folder, Conversion(skip="lm_head.weight"))
    offline.import_hf(folder, tmp_path / "untied", rules=Conversion(config={"tie_word_embeddings": False}))
    assert stored(export_hf(tmp_path / "untied", out, config_from=folder)) == stored(folder)
    assert config_of(out)["tie_word_embeddings"] is False


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_head_that_repeats_the_embedding_is_accepted(tmp_path, dtype):
    embedding = llama_weights()["model.embed_tokens.weight"]
    folder = write_folder(tmp_path / "hf", llama_weights() | {"lm_head.weight": embedding.astype(dtype)}, TIED)
    np.testing.assert_array_equal(imported(folder, Conversion(pad_vocab_to=8))[EMBEDDING][:101], embedding)


def test_a_frozen_head_does_not_follow_an_embedding_that_was_trained(tmp_path, root, out):
    base = write_folder(tmp_path / "base", {n: w for n, w in llama_weights().items() if n != "lm_head.weight"}, TIED)
    model = imported(base) | {EMBEDDING: parameter(imported(base)[EMBEDDING] + 1, EMBEDDING)}
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, model, trainable_only=True)
    with pytest.raises(MismatchError, match="but they differ"):
        export_hf(root, out, config_from=base)


def test_a_tied_base_does_not_offer_its_old_embedding_as_the_head(tmp_path, root):
    base = write_folder(tmp_path / "base", {n: w for n, w in llama_weights().items() if n != "lm_head.weight"}, TIED)
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, {EMBEDDING: parameter(imported(base)[EMBEDDING] + 1, EMBEDDING)}, trainable_only=True)
    with pytest.raises(MismatchError, match=f"lacks '{HEAD}'"):
        load_checkpoint(root, blank(imported(base)))


def test_weights_that_transformers_would_take_from_other_files_are_refused(hf, tmp_path, root, out):
    other = write_folder(tmp_path / "other", llama_weights(), {**LLAMA, "transformers_weights": "tuned.safetensors"})
    with pytest.raises(DamagedCheckpointError, match=r"tuned\.safetensors"):
        imported(other)
    assert config_of(export_hf(save(root, imported(hf)), out, config_from=other)) == LLAMA
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (hf / name).write_text("{}")
    with pytest.raises(UnsupportedFormatError, match="PEFT adapter"):
        imported(hf)


@pytest.mark.parametrize(
    "rename", [{"decoder.layers": "blocks"}, lambda name: name.replace("decoder.layers", "blocks")]
)
def test_an_export_undoes_every_renaming_since_the_import(hf, tmp_path, root, out, rename):
    model = blank(imported(hf), lambda name: name.replace("decoder.layers", "blocks"))
    load_hf_checkpoint(hf, model, rename=rename)
    offline.reshard(save(root, model), tmp_path / "second", rename={"blocks": "stack"}, include="*.weight")
    model = blank(imported(hf), lambda name: name.replace("decoder.layers", "h"))
    load_checkpoint(tmp_path / "second", model, rename={"stack": "h"})
    assert stored(export_hf(save(tmp_path / "third", model), out, config_from=hf)) == stored(hf)


def test_renamed_weights_on_top_of_their_base(toy, root, out):
    model = {"first.weight": parameter(np.zeros((2, 3), "f4"), "first.weight")}
    with Checkpointer(root, base=toy, rules=AS_STORED) as ckpt:
        ckpt.resume(model, path=toy, weights_only=True, strict=False, rename={"model.a": "first"})
        model["first.weight"].set_data(model["first.weight"] + 1)
        ckpt.save(1, model, trainable_only=True)
    assert_same(arrays(export_hf(root, out, config_from=toy)), TOY | {"model.a.weight": TOY["model.a.weight"] + 1})


def test_weights_that_were_moved_to_another_place_in_the_model_stay_there(toy, root, out):
    load_hf_checkpoint(toy, model := blank(TOY), rules=AS_STORED, rename={"a": "b", "b": "a"})
    swapped = dict(zip(TOY, reversed(TOY.values()), strict=True))
    assert_same(arrays(export_hf(save(root, model), out, config_from=toy)), swapped)


@pytest.mark.parametrize(
    ("weights", "rules", "message"),
    [
        (TOY | {"blocks.weight": np.ones(2)}, AS_STORED, r"the model has no 'blocks\.weight'"),
        ({"model.a.weight": np.ones((2, 3))}, AS_STORED, r"would lack 'model\.b\.weight'"),
        (TOY | {"model.b.weight": np.ones((3, 2))}, AS_STORED, r"has shape \(3, 2\), not \(2, 3\)"),
        (TOY, Conversion(rules=[Rule("model.a.weight", "model.A.weight")], keep="*"), r"would lack 'model\.a"),
        (TOY, Conversion(rules=[Rule("model.a.weight", "model.a.weight", transpose=True)], keep="*"), "has shape"),
    ],
)
def test_an_export_is_compared_with_the_weights_beside_the_config(toy, root, out, weights, rules, message):
    with pytest.raises(MismatchError, match=message):
        export_hf(save(root, weights), out, config_from=toy, rules=rules)
    assert not out.exists()


def test_a_family_model_with_a_further_head_needs_that_head(hf, tmp_path, root, out):
    reward = write_folder(tmp_path / "reward", llama_weights() | {"score.weight": np.ones((1, 16), "f4")})
    with pytest.raises(MismatchError, match=r"would lack 'score\.weight'"):
        export_hf(save(root, imported(hf)), out, config_from=reward)
    named = Conversion(keep="score.*")
    assert stored(export_hf(save(tmp_path / "a", imported(reward, named)), out, config_from=hf, rules=named)) == stored(
        reward
    )


def test_columns_that_contradict_the_config_are_refused_in_both_directions(hf, tmp_path, root, out):
    with pytest.raises(MismatchError, match=r"must have shape \(16, 16\), not \(16, 8\)"):
        export_hf(save(root, imported(hf) | {QKV: imported(hf)[QKV][:, :8]}), out, config_from=hf)
    narrow = llama_weights() | {"model.layers.0.mlp.down_proj.weight": np.ones((16, 20), "f4")}
    with pytest.raises(MismatchError, match=r"should be float32 \(16, 24\)"):
        imported(write_folder(tmp_path / "narrow", narrow))


def test_a_weight_that_the_import_skipped_is_exported_once_it_is_trained(toy, root, out):
    load_hf_checkpoint(toy, model := blank(TOY), rules=Conversion(keep="*", skip=("*.b.*", "aux")), strict=False)
    save(root, model | {"aux": np.ones(1)})
    assert open_checkpoint(root).extra["hf_conversion"]["skip"]
    assert_same(arrays(export_hf(root, out, config_from=toy)), TOY | {"model.b.weight": np.zeros((2, 3), "f4")})
