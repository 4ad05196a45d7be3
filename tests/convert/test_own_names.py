"""Models with the folder's own names, and folders as people really have them."""

import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from mindformers_ckpt import (
    Checkpointer,
    Conversion,
    MismatchError,
    Rule,
    UnsupportedFormatError,
    export_hf,
    load_checkpoint,
    load_hf_checkpoint,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.convert.naming.respelling import respelled
from tests.convert.folders import (
    EMBEDDING,
    HEAD,
    LLAMA,
    QKV,
    K,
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
from tests.support.ranks import run_ranks
from tests.support.tensors import parameter

HF, EMBED, LM_HEAD = llama_weights(), "model.embed_tokens.weight", "lm_head.weight"
BACKBONE = {name: value for name, value in HF.items() if name != LM_HEAD}
OTHER, TIED = {"model_type": "unheard_of", "tie_word_embeddings": False}, {"tie_word_embeddings": True}
UNTIE = Conversion(config={"tie_word_embeddings": False})


def blank(weights, trainable=lambda _: True):
    return {name: parameter(value * 0, name, trainable=trainable(name)) for name, value in weights.items()}


def values(model):
    return {name: param.asnumpy() for name, param in model.items()}


def loaded(folder, expected, **options):
    report = load_hf_checkpoint(folder, model := blank(expected), **options)
    assert_same(values(model), expected)
    return model, report


def renamed(weights, rename):
    return {rename(name): value for name, value in weights.items()}


@pytest.mark.parametrize("config", [LLAMA, OTHER, {**LLAMA, "hidden_size": None}, {}])
def test_any_model_type_loads_and_exports_with_no_rules(tmp_path, root, out, config):
    model, report = loaded(folder := write_folder(tmp_path / "hf", HF, config), HF)
    assert not report.unexpected
    assert stored(export_hf(save(root, model), out, config_from=folder)) == stored(folder)


@pytest.mark.parametrize(
    ("weights", "problem"),
    [
        ({name: value for name, value in HF.items() if ".0.mlp." not in name}, r"would lack 'model\.layers\.0\.mlp"),
        (BACKBONE, "would lack 'lm_head"),
        (HF | {"model.layers.9.input_layernorm.weight": HF["model.norm.weight"]}, r"has no 'model\.layers\.9"),
        (HF | {EMBED: HF[EMBED][1:]}, "has shape"),
        ({"0.weight": HF[EMBED]}, r"has no '0\.weight'"),
    ],
)
def test_a_table_checks_an_export_where_there_is_only_a_config(tmp_path, root, out, weights, problem):
    (folder := write_folder(tmp_path / "hf", HF)).joinpath("model.safetensors").unlink()
    step = save(root, weights)
    with pytest.raises(MismatchError, match=problem):
        export_hf(step, out, config_from=folder)
    export_hf(step, out, config_from=folder, rules=Conversion(family="none", keep="*"))
    assert open_checkpoint(out).names() == sorted(weights)


def test_names_that_nothing_can_check_are_exported_only_on_the_callers_word(tmp_path, root, out):
    (folder := write_folder(tmp_path / "hf", HF, OTHER)).joinpath("model.safetensors").unlink()
    step = save(root, HF)
    with pytest.raises(MismatchError, match="family='none'"):
        export_hf(step, out, config_from=folder)
    assert open_checkpoint(export_hf(step, out, config_from=folder, rules=Conversion(family="none"))).names() == sorted(
        HF
    )


def test_a_model_with_no_table_keeps_its_names_offline(tmp_path, root, out):
    offline.import_hf(folder := write_folder(tmp_path / "hf", BACKBONE, OTHER | TIED), root)
    assert open_checkpoint(root).names() == sorted(BACKBONE)
    loaded(root, BACKBONE | {LM_HEAD: HF[EMBED]})
    assert stored(export_hf(root, out, config_from=folder)) == stored(folder)
    offline.import_hf(write_folder(tmp_path / "llama", HF), tmp_path / "own", rules=Conversion(family="none"))
    assert open_checkpoint(tmp_path / "own").names() == sorted(HF)


WRAPPERS = {
    "DDP": lambda name: f"module.{name}",
    "compiled within DDP": lambda name: f"module._orig_mod.{name}",
    "compiled layers": lambda name: name.replace("layers.0.", "layers.0._orig_mod._checkpoint_wrapped_module."),
    "PEFT": lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
    "TRL": lambda name: f"pretrained_model.{name}",
    "Lightning": lambda name: f"model.{name}",
    "no head": lambda name: name.removeprefix("model."),
}


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_prefixes_of_training_wrappers_and_leftovers(hf, tmp_path, root, out, wrapper, is_own):
    leftovers = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2, "f4"),
        "model.layers.0.self_attn.bias": np.ones((1, 1, 3, 3), bool),
        "model.position_ids": np.arange(4),
    }
    folder = write_folder(tmp_path / "wrapped", renamed(HF | leftovers, WRAPPERS[wrapper]))
    model = blank(expected := HF if is_own else imported(hf))
    with Checkpointer(root) as ckpt:
        assert not ckpt.resume(model, path=folder, weights_only=True).unexpected
        ckpt.save(1, model)
    assert_same(values(model), expected)
    keeps_its_form = is_own and wrapper in ("Lightning", "no head")
    assert_same(
        arrays(export_hf(root, out, config_from=folder)), renamed(HF, WRAPPERS[wrapper]) if keeps_its_form else HF
    )


def test_a_model_with_its_own_code_keeps_a_part_that_is_named_like_a_wrapper(tmp_path, root, out):
    weights = {f"pretrained_model.{name}": value for name, value in BACKBONE.items()} | {"score.weight": HF[LM_HEAD]}
    folder = write_folder(tmp_path / "hf", weights, OTHER | {"auto_map": {"AutoModel": "reward.Model"}})
    assert stored(export_hf(save(root, loaded(folder, weights)[0]), out, config_from=folder)) == stored(folder)


def test_a_later_load_of_adapters_leaves_the_rules_of_the_import(hf, tmp_path, root, out):
    rules, layer = Conversion(qkv="blocks"), QKV.removesuffix(".weight")
    weights = imported(hf, rules)
    factors = {f"{layer}.lora_a": weights[QKV][:1] * 0, f"{layer}.lora_b": weights[QKV][:, :1] * 0}
    with Checkpointer(tmp_path / "adapters") as ckpt:
        ckpt.save(1, factors, extra={"lora_config": {"lora_alpha": 1}})
    load_hf_checkpoint(hf, model := blank(weights | factors), rules=rules)
    load_checkpoint(tmp_path / "adapters", model, strict=False)
    assert stored(export_hf(save(root, model), out, config_from=hf, merge_lora=True)) == stored(hf)


def test_two_tensors_under_one_name_are_settled_by_skip(tmp_path):
    folder = write_folder(tmp_path / "hf", HF | {f"module.{K}": HF[K] + 1})
    with pytest.raises(MismatchError, match=r"both stand for.*`skip`"):
        loaded(folder, HF)
    loaded(folder, HF, rules=Conversion(skip="module.*"))


@pytest.mark.parametrize(
    "rename",
    [{"model": "net", "lm_head": "out"}, lambda name: name.replace("model.", "net.").replace("lm_head", "out")],
)
def test_a_rename_is_reversed_and_does_not_make_frozen_weights_the_steps(tmp_path, root, out, rename):
    hf = write_folder(tmp_path / "hf", BACKBONE, LLAMA | TIED)
    expected = renamed(BACKBONE, lambda name: name.replace("model.", "net.")) | {"out.weight": HF[EMBED]}
    adapter = {"net.layers.0.self_attn.k_proj.lora_A": np.ones((2, 16), "f4")}
    adapter["net.layers.0.self_attn.k_proj.lora_B"] = np.ones((4, 2), "f4")
    load_hf_checkpoint(hf, model := blank(expected, trainable=lambda _: False), rename=rename)
    with Checkpointer(root, base=hf) as ckpt:
        ckpt.save(1, model | {name: parameter(value, name) for name, value in adapter.items()}, trainable_only=True)
        ckpt.resume(again := blank(expected | adapter))
    assert open_checkpoint(root).names() == sorted(adapter)
    assert_same(values(again), expected | adapter)
    export_hf(root, out, config_from=hf, merge_lora=True, lora_alpha=3)
    assert_same(arrays(out), BACKBONE | {K: HF[K] + 3})


def test_each_stage_sees_the_base_as_the_whole_job_does(tmp_path, root, out):
    """The last stage has only a head, which says nothing of the prefix that the others have."""
    hf = write_folder(tmp_path / "hf", renamed(BACKBONE, WRAPPERS["no head"]), LLAMA | TIED)

    def train(group):
        expected = {LM_HEAD: HF[EMBED]} if group.rank else BACKBONE
        stage = blank(expected, trainable=lambda name: name == K)
        with Checkpointer(root, base=hf, group=group) as ckpt:
            ckpt.resume(stage, path=hf, weights_only=True)
            ckpt.save(1, stage, trainable_only=True)
            ckpt.resume(again := blank(expected))
        assert_same(values(again), expected)

    run_ranks(2, train)
    assert open_checkpoint(root).names() == [K]
    assert stored(export_hf(root, out, config_from=hf)) == stored(hf)


@pytest.mark.parametrize("held", [[EMBED], [LM_HEAD], [EMBED, LM_HEAD]])
@pytest.mark.parametrize("in_folder", [[EMBED], [LM_HEAD], [EMBED, LM_HEAD]])
@pytest.mark.parametrize("config", [LLAMA | TIED, {"model_type": "unheard_of"}, {"text_config": TIED}])
def test_a_tied_tensor_may_have_either_name_on_either_side(tmp_path, root, out, held, in_folder, config):
    rest = {name: value for name, value in BACKBONE.items() if name != EMBED}
    folder = write_folder(tmp_path / "hf", rest | dict.fromkeys(in_folder, HF[EMBED]), config)
    model, report = loaded(folder, rest | dict.fromkeys(held, HF[EMBED]))
    assert not report.unexpected
    for name in held:
        model[name].set_data(model[name] + 1)
    assert_same(arrays(export_hf(save(root, model), out, config_from=folder)), rest | {in_folder[0]: HF[EMBED] + 1})


@pytest.mark.parametrize("is_own", [True, False])
def test_a_head_that_is_untied_starts_from_the_embedding_and_must_be_exported(hf, tmp_path, root, out, is_own):
    folder = write_folder(tmp_path / "tied", BACKBONE, LLAMA | TIED)
    weights, head = (HF, LM_HEAD) if is_own else (imported(hf), HEAD)
    model, _ = loaded(folder, weights | {head: HF[EMBED]}, rules=UNTIE)
    assert_same(arrays(export_hf(save(root, model), out, config_from=folder)), HF | {LM_HEAD: HF[EMBED]})
    assert config_of(out)["tie_word_embeddings"] is False
    del model[head]
    with pytest.raises(MismatchError, match="lack"):
        export_hf(save(tmp_path / "headless", model), tmp_path / "refused", config_from=folder)


def test_a_tie_that_is_not_known_takes_two_rules(tmp_path, root, out):
    folder = write_folder(tmp_path / "hf", {"words": HF[EMBED]}, OTHER)
    rules = Conversion(keep="*", rules=(Rule("words", "words"), Rule("head", "head", tied_to="words")))
    model, _ = loaded(folder, {"words": HF[EMBED], "head": HF[EMBED]}, rules=rules)
    assert stored(export_hf(save(root, model), out, config_from=folder)) == stored(folder)


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("head", [{}, {"score.weight": np.ones((1, 16), "f4")}])
def test_no_head_or_another_head(hf, tmp_path, root, out, head, is_own):
    folder = write_folder(tmp_path / "other", BACKBONE | head)
    whole, lm_head = (HF, LM_HEAD) if is_own else (imported(hf), HEAD)
    model, _ = loaded(folder, {name: value for name, value in whole.items() if name != lm_head} | head)
    assert stored(export_hf(save(root, model), out, config_from=folder)) == stored(folder)
    with pytest.raises(MismatchError, match=f"lacks '{lm_head}'.*strict=False"):
        load_hf_checkpoint(folder, blank(whole))
    assert load_hf_checkpoint(folder, blank(whole), strict=False).missing == [lm_head]

    if head:  # as if it had started from the language model
        with pytest.raises(MismatchError, match=r"score\.weight.*only its own config\.json"):
            export_hf(root, tmp_path / "new", config_from=hf)
        config = write_folder(tmp_path / "config", {}, LLAMA | {"architectures": ["LlamaForSequenceClassification"]})
        assert stored(export_hf(root, tmp_path / "new", config_from=config)) == stored(folder)


def test_parts_that_the_model_never_had_are_copied_and_nothing_else_is(tmp_path, root, out):
    tower = {f"vision_tower.layers.{n}.weight": unique(str(n), (2, 2)) for n in (0, 1)}
    second = {"model.layers.1.input_layernorm.weight": np.ones(16, "f4")}
    folder = write_folder(tmp_path / "hf", HF | second | tower, OTHER)
    model, report = loaded(folder, HF | second)
    assert report.unexpected == list(tower)
    load_checkpoint(save(tmp_path / "first", model), model := blank(HF | second))
    assert stored(export_hf(save(root, model), out, config_from=folder)) == stored(folder)

    del model[LM_HEAD]
    for name, weights in {"headless": model, "shallow": loaded(folder, HF)[0], "unloaded": HF | second}.items():
        with pytest.raises(MismatchError, match=r"would lack.*`skip`"):
            export_hf(save(tmp_path / name, weights), tmp_path / "refused", config_from=folder)
    export_hf(tmp_path / "unloaded", tmp_path / "skipped", config_from=folder, rules=Conversion(skip="vision_tower.*"))
    assert_same(arrays(tmp_path / "skipped"), HF | second)


@pytest.mark.parametrize("is_stacked_in_folder", [True, False])
def test_experts_one_by_one_on_one_side_and_stacked_on_the_other(tmp_path, root, out, is_stacked_in_folder):
    prefix, norm = "model.layers.0.mlp.experts.", {"model.norm.weight": np.ones(4, "f4")}
    gate_up, down = unique("a", (3, 10, 4)), unique("b", (3, 4, 5))
    stacked, apart = {f"{prefix}gate_up_proj": gate_up, f"{prefix}down_proj": down}, {}
    for n in range(3):
        parts = {"gate": gate_up[n, :5], "up": gate_up[n, 5:], "down": down[n]}
        apart |= {f"{prefix}{n}.{part}_proj.weight": value for part, value in parts.items()}
    in_folder, in_model = (stacked, apart) if is_stacked_in_folder else (apart, stacked)
    model, _ = loaded(folder := write_folder(tmp_path / "hf", in_folder | norm, OTHER), in_model | norm)
    assert stored(export_hf(save(root, model), out, config_from=folder)) == stored(folder)


def test_mixed_dtypes_are_fused_in_one_that_holds_them_all(hf, tmp_path):
    small = {name: value % 64 for name, value in HF.items()}
    mixed = {name: value.astype("f2" if name == K else ml_dtypes.bfloat16) for name, value in small.items()}
    weights = imported(write_folder(tmp_path / "mixed", mixed))
    assert weights[EMBEDDING].dtype == ml_dtypes.bfloat16
    assert_same({QKV: weights[QKV]}, {QKV: imported(hf)[QKV] % 64})


@pytest.mark.parametrize(
    ("files", "index"),
    [
        (["model.fp16.safetensors"], None),
        (["diffusion_pytorch_model.safetensors"], None),
        ([f"model.bf16-0000{n}-of-00002.safetensors" for n in (1, 2)], "model.safetensors.index.bf16.json"),
        ([f"model-0000{n}-of-00002.fp16.safetensors" for n in (1, 2)], "model.safetensors.index.fp16.json"),
    ],
)
def test_variant_file_names(hf, root, out, files, index):
    (hf / "model.safetensors").unlink()
    places = {name: files[number % len(files)] for number, name in enumerate(HF)}
    for file in files:
        save_file({name: value for name, value in HF.items() if places[name] == file}, hf / file)
    if index:
        (hf / index).write_text(json.dumps({"weight_map": places}))
    offline.import_hf(hf, root)
    assert_same(arrays(export_hf(root, out, config_from=hf)), HF)
    assert sorted(file.name for file in out.iterdir()) == ["config.json", "model.safetensors"]


def test_one_of_several_variants_is_chosen_in_the_config(hf):
    save_file({name: value + 1 for name, value in HF.items()}, hf / "model.ema.safetensors")
    loaded(hf, HF)
    (hf / "model.safetensors").rename(hf / "model.fp32.safetensors")
    with pytest.raises(UnsupportedFormatError, match="several variants") as raised:
        loaded(hf, HF)
    entry = str(raised.value).partition("by adding ")[2].partition(" to its")[0]
    (hf / "config.json").write_text(json.dumps(LLAMA | json.loads(f"{{{entry}}}")))
    loaded(hf, {name: value + 1 for name, value in HF.items()})


def test_a_tied_head_is_there_after_an_offline_import_as_it_is_in_the_folder(hf, tmp_path, root):
    offline.import_hf(write_folder(tmp_path / "tied", BACKBONE, LLAMA | TIED), root)
    offline.reshard(root, tmp_path / "renamed", rename={"embedding": "first"}, include="*.weight")
    expected = imported(hf) | {HEAD: HF[EMBED]}
    assert HEAD not in open_checkpoint(root).names()
    loaded(tmp_path / "renamed", renamed(expected, lambda name: name.replace("embedding.", "first.")))
    with Checkpointer(tmp_path / "tuned", base=root) as ckpt:
        ckpt.resume(model := blank(expected, lambda name: name == QKV), path=root, weights_only=True)
        ckpt.save(1, model, trainable_only=True)
        ckpt.resume(again := blank(expected))
    assert_same(values(again), expected)
    assert open_checkpoint(tmp_path / "tuned").names() == [QKV]


PARTS = st.sampled_from(["model", "transformer", "language_model", "visual", "lm_head", "LayerNorm", "gamma", "weight"])
NAMES = st.sets(st.lists(PARTS, min_size=1, max_size=3).map(".".join), max_size=8)


@settings(max_examples=200)
@given(NAMES, NAMES)
def test_respelling_never_joins_two_tensors_nor_moves_one_that_fits(in_folder, in_model):
    spellings = respelled(sorted(in_folder), {}, in_model.__contains__)
    assert not spellings.keys() & in_model
    assert len({spellings.get(name, name) for name in in_folder}) == len(in_folder)
