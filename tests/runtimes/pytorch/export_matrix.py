"""Tiny models of each kind, the ways to fine-tune them, and the round trip that every pair of those has to make."""

import warnings
import zlib
from contextlib import contextmanager
from copy import deepcopy
from typing import NamedTuple

import peft
import torch
import transformers

from mindformers_ckpt import Checkpointer, export_adapter, export_hf, load_hf_checkpoint, open_checkpoint

TOKENS = torch.tensor([[3, 17, 42, 9, 5, 2]])
ADDED_TOKENS = torch.tensor([[3, 62, 42, 65, 5, 2]])
PIXELS = torch.linspace(-1, 1, 3 * 16 * 16).reshape(1, 3, 16, 16)

_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _SMALL | {"vocab_size": 61, "pad_token_id": 0}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_MOE = _DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2}
_GPT2 = {"vocab_size": 61, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "pad_token_id": 0}
_T5 = {"vocab_size": 61, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "eos_token_id": 2}
_BART = {"vocab_size": 61, "d_model": 8, "max_position_embeddings": 8}
_BART |= {f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("attention_heads", "ffn_dim")}
_BART |= {"encoder_layers": 1, "decoder_layers": 1}
_VIT = _SMALL | {"image_size": 16, "patch_size": 8, "num_labels": 5}
_SWIN = {"image_size": 16, "patch_size": 4, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2}
_RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic", "num_labels": 5}


class Kind(NamedTuple):
    """`published` is the class that wrote the base's folder, and `task` the class that is built from it."""

    published: str
    sizes: dict
    task: str
    layers: tuple[str, str]  # two that take adapters
    embedding: str | None = None
    head: str = "classifier"
    new_head: bool = False


def _text_kinds(name, published, sizes, task, layers, embedding, head, classifier):
    tied, untied = (sizes | {"tie_word_embeddings": is_tied} for is_tied in (True, False))
    return {
        f"tied {name}": Kind(published, tied, task, layers, embedding, head),
        f"untied {name}": Kind(published, untied, task, layers, embedding, head),
        f"{name} classifier": Kind(published, tied, "SequenceClassification", layers, embedding, classifier, True),
    }


_ATTENTION = ("q_proj", "v_proj")
KINDS = {
    **_text_kinds("llama", "LlamaForCausalLM", _DECODER, "CausalLM", _ATTENTION, "embed_tokens", "lm_head", "score"),
    **_text_kinds("mixtral", "MixtralForCausalLM", _MOE, "CausalLM", _ATTENTION, "embed_tokens", "lm_head", "score"),
    **_text_kinds(
        "bert", "BertForPreTraining", _TEXT, "MaskedLM", ("query", "value"), "word_embeddings", "decoder", "classifier"
    ),
    **_text_kinds(
        "t5", "T5ForConditionalGeneration", _T5, "Seq2SeqLM", ("q", "v"), "embed_tokens", "lm_head", "out_proj"
    ),
    "gpt2 from a backbone": Kind("GPT2Model", _GPT2, "CausalLM", ("c_attn", "c_fc"), "wte", "lm_head"),
    "tied bart": Kind("BartForConditionalGeneration", _BART, "Seq2SeqLM", _ATTENTION, "embed_tokens", "lm_head"),
    "vit": Kind("ViTForImageClassification", _VIT, "ImageClassification", _ATTENTION),
    "vit with fewer labels": Kind("ViTForImageClassification", _VIT, "ImageClassification", _ATTENTION, new_head=True),
    "swin classifier": Kind("SwinModel", _SWIN, "ImageClassification", _ATTENTION, new_head=True),
    "resnet": Kind(
        "ResNetForImageClassification",
        _RESNET,
        "ImageClassification",
        ("0.convolution", "1.convolution"),
        head="classifier.1",
    ),
}


def _lora(kind, **options):
    saved = [*options.pop("modules_to_save", ()), *([kind.head] if kind.new_head else ())]
    options = {"r": 2, "lora_alpha": 6, "target_modules": list(kind.layers), **options}
    return peft.LoraConfig(modules_to_save=sorted(set(saved)) or None, **options)


def _wrapping(options):
    return lambda model, kind: peft.get_peft_model(model, _lora(kind, **options(kind)))


def _last_layers(model, kind):
    for name, weight in model.named_parameters():
        weight.requires_grad_(kind.layers[1] in name or kind.head in name)
    return model


def _unfrozen_by_hand(model, kind):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[kind.layers[0]]))
    for name, weight in model.named_parameters():
        if any(part in name.lower() for part in ("norm", kind.head, kind.embedding or "norm")):
            weight.requires_grad_()
    return model


def _two_adapters(active):
    def wrap(model, kind):
        model = peft.get_peft_model(model, _lora(kind, target_modules=[kind.layers[0]]), adapter_name="first")
        saved = [kind.head] if len(active) == 1 else None
        second = peft.LoraConfig(r=3, lora_alpha=2, target_modules=list(kind.layers), modules_to_save=saved)
        model.add_adapter("second", second)
        if len(active) == 1:
            model.set_adapter(active[0])
        else:
            model.base_model.set_adapter(active)
        return model

    return wrap


class Tuning(NamedTuple):
    wrap: object
    needs_embedding: bool = False
    adds_tokens: bool = False
    needs_old_head: bool = False
    needs_one_stack: bool = False  # PEFT itself fails at it on a model with an encoder and a decoder


def _both(kind):
    return {"modules_to_save": [kind.embedding, kind.head]}


TUNINGS = {
    "all weights": Tuning(lambda model, kind: model),
    "last layers": Tuning(_last_layers),
    "all weights, added tokens": Tuning(lambda model, kind: model, True, True),
    "lora": Tuning(_wrapping(lambda kind: {})),
    "patterns": Tuning(
        _wrapping(
            lambda kind: {"use_rslora": True, "rank_pattern": {kind.layers[0]: 3}, "alpha_pattern": {kind.layers[1]: 9}}
        )
    ),
    "all linear layers": Tuning(_wrapping(lambda kind: {"target_modules": "all-linear"}), needs_embedding=True),
    "dora": Tuning(_wrapping(lambda kind: {"use_dora": True})),
    "dora on the embedding": Tuning(
        _wrapping(lambda kind: {"use_dora": True, "target_modules": [kind.embedding]}), True
    ),
    "biases": Tuning(_wrapping(lambda kind: {"bias": "all"})),
    "lora on the embedding": Tuning(_wrapping(lambda kind: {"target_modules": [kind.embedding]}), True),
    "saved embedding": Tuning(_wrapping(lambda kind: {"modules_to_save": [kind.embedding]}), True),
    "saved head": Tuning(_wrapping(lambda kind: {"modules_to_save": [kind.head]})),
    "saved embedding and head": Tuning(_wrapping(_both), True),
    "kept tied": Tuning(
        _wrapping(lambda kind: {"modules_to_save": [kind.embedding], "ensure_weight_tying": True}),
        True,
        needs_one_stack=True,
    ),
    "unfrozen by hand": Tuning(_unfrozen_by_hand),
    "added tokens, frozen": Tuning(_wrapping(lambda kind: {}), True, True),
    "added tokens, saved": Tuning(_wrapping(_both), True, True),
    "added tokens, adapted": Tuning(
        _wrapping(lambda kind: {"target_modules": [kind.embedding]}), True, True, needs_one_stack=True
    ),
    "added tokens, trained alone": Tuning(_wrapping(lambda kind: {"trainable_token_indices": [62, 65]}), True, True),
    "first of two adapters": Tuning(_two_adapters(["first"])),
    "second of two adapters": Tuning(_two_adapters(["second"])),
    "two active adapters": Tuning(_two_adapters(["first", "second"]), needs_old_head=True),
}


class Cell(NamedTuple):
    kind: str
    tuning: str
    trainable_only: bool

    def __str__(self):
        return f"{self.kind}; {self.tuning}; {'trainable-only' if self.trainable_only else 'full'}"


def all_cells():
    return [
        Cell(name, how, trainable_only)
        for name, kind in KINDS.items()
        for how, tuning in TUNINGS.items()
        if (kind.embedding or not tuning.needs_embedding) and not (kind.new_head and tuning.needs_old_head)
        if not (tuning.needs_one_stack and "ForConditionalGeneration" in kind.published)
        for trainable_only in (False, True)
    ]


def publish(kind, folder):
    """Write the base's folder. No weight is zero or one, so that a lost bias or gain shows."""
    torch.manual_seed(0)
    model_class = getattr(transformers, kind.published)
    model = model_class(model_class.config_class(**deepcopy(kind.sizes)))
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) / 5
    model.save_pretrained(folder)
    return folder


def from_base(kind, tuning, base):
    """The model as its user builds it before PEFT wraps it. Its new parts are random."""
    options = {"num_labels": 3, "ignore_mismatched_sizes": True} if kind.new_head else {}
    model = getattr(transformers, f"AutoModelFor{kind.task}").from_pretrained(base, **options)
    if tuning.adds_tokens:
        model.resize_token_embeddings(67, mean_resizing=False)
    return model


def outputs(model, kind, tuning):
    tokens = ADDED_TOKENS if tuning.adds_tokens else TOKENS
    inputs = {"input_ids": tokens} if kind.embedding else {"pixel_values": PIXELS}
    if "ForConditionalGeneration" in kind.published:
        inputs["decoder_input_ids"] = tokens
    return model(**inputs).logits


def train(model, kind, tuning):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        logits = outputs(model.train(), kind, tuning)
        (logits - torch.randn_like(logits)).square().mean().backward()
        optimizer.step()
    return optimizer


@contextmanager
def peft_finds_every_key():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found (missing|unexpected)")
        yield


def opened(folder):
    """The export as the class that it names, which must have a place for each tensor and a tensor for each place."""
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, info = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def trained(model, kind, tuning):
    """Train the model. Return its optimizer, and a check that another model gives the same logits."""
    with torch.no_grad():
        untrained = outputs(model.eval(), kind, tuning)
    optimizer = train(model, kind, tuning)
    with torch.no_grad():
        expected = outputs(model.eval(), kind, tuning)
    assert not torch.allclose(untrained, expected, atol=1e-2)

    @torch.no_grad()
    def check(what, other):
        actual = outputs(other.eval(), kind, tuning)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, msg=lambda text: f"{what}: {text}")

    return optimizer, check


def round_trip(cell, base, folder):
    """Train, save, resume, export and import. Every model on the way has to give the trained one's logits."""
    kind, tuning = KINDS[cell.kind], TUNINGS[cell.tuning]
    torch.manual_seed(zlib.crc32(str(cell).encode()))

    def fresh():
        return tuning.wrap(from_base(kind, tuning, base), kind)

    model = fresh()
    optimizer, check = trained(model, kind, tuning)
    with Checkpointer(folder / "run", base=base if cell.trainable_only else None) as ckpt:
        ckpt.save(1, model, optimizer, trainable_only=cell.trainable_only)
        resumed = fresh()
        with torch.no_grad():  # so that a frozen weight which the resume leaves out shows
            for weight in resumed.parameters():
                weight += 1
        ckpt.resume(resumed, torch.optim.Adam([weight for weight in resumed.parameters() if weight.requires_grad]))
    check("resumed", resumed)
    if cell.trainable_only and cell.tuning == "lora":  # the base has to fit, or its weights would be in every step
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        stored = frozen.intersection(open_checkpoint(folder / "run").names())
        assert all(kind.head in name or "classification_head" in name for name in stored)

    has_adapter = isinstance(model, peft.PeftModel)
    whole = export_hf(folder / "run", folder / "whole", config_from=base, merge_lora=has_adapter)
    check("exported whole", opened(whole))
    if not has_adapter:
        load_hf_checkpoint(whole, again := fresh())
        check("imported whole", again)
        return
    adapter = export_adapter(folder / "run", folder / "adapter", config_from=base)
    with peft_finds_every_key():
        check("exported alone", peft.PeftModel.from_pretrained(from_base(kind, tuning, base), adapter))
    if "two" not in cell.tuning:
        load_hf_checkpoint(adapter, again := fresh(), base=base)
        check("imported alone", again)
