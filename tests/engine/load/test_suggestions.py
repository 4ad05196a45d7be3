"""A load whose names do not fit shows both sides, and the rename that it suggests loads the right values."""

import random
import re
import time

import numpy as np
import pytest

from mindformers_ckpt import MismatchError, load_checkpoint, save_checkpoint
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from mindformers_ckpt.engine.load.suggestions import suggest_rename

LAYER = ["attn.q.weight", "attn.k.weight", "attn.norm.weight", "mlp.up.weight", "mlp.down.weight"]
NAMES = ["embed.weight", *(f"layers.{n}.{name}" for n in range(3) for name in LAYER), "head.weight", "final.weight"]


def numbered(names, state=""):
    return {state + name: np.full(2, number + len(state), "f4") for number, name in enumerate(names, 1)}


def blank(tensors):
    return {name: np.zeros_like(value) for name, value in tensors.items()}


def refusal(root, *targets, **options):
    with pytest.raises(MismatchError) as caught:
        load_checkpoint(root, *targets, **options)
    return str(caught.value)


def advised(message):
    return eval(re.search(r"rename=(.*)", message)[1])


def assert_advice_loads(root, stored, wanted, states=(), **options):
    def side(names):
        return [numbered(names), *([numbered(names, state) for state in states] and [moments(names)])]

    def moments(names):
        return {name: value for state in states for name, value in numbered(names, state).items()}

    save_checkpoint(1, *side(stored), save_checkpoint_path=root)
    targets = list(map(blank, side(wanted)))
    message = refusal(root, *targets, **options)
    load_checkpoint(root, *targets, **options | {"rename": advised(message)})
    np.testing.assert_equal(targets, side(wanted))
    return message


def replaced(*pairs):
    names = NAMES
    for old, new in pairs:
        names = [re.sub(old, new, name) for name in names]
    return names


@pytest.mark.parametrize("states", [(), ("adam_m.", "adam_vv.")])
@pytest.mark.parametrize(
    ("stored", "wanted", "advice"),
    [
        (replaced(("^", "module.")), NAMES, "{'module': ''}"),
        (replaced(("^", "a.b.")), replaced(("^", "net.")), "{'a.b': 'net'}"),
        (NAMES, replaced(("^", "net.")), "'layers': 'net.layers'"),
        (NAMES, replaced(("layers", "blocks")), "{'layers': 'blocks'}"),
        (NAMES, replaced(("layers", "model.h"), ("mlp", "ffn")), "'mlp': 'ffn'"),
        (NAMES, replaced(("norm.weight", "norm.gamma")), "{'norm.weight': 'norm.gamma'}"),
        (NAMES, replaced(("attn", "mixer"), ("norm.weight", "norm.gamma")), "'attn': 'mixer'"),
        (replaced(("attn", "_checkpoint_wrapped_module.attn")), NAMES, "{'_checkpoint_wrapped_module': ''}"),
    ],
)
def test_the_suggested_rename_loads_each_tensor_into_its_place(root, stored, wanted, advice, states):
    message = assert_advice_loads(root, stored, wanted, states)
    assert advice in message
    for side, other in ((stored, wanted), (wanted, stored)):
        assert any(repr(name) in message for name in set(side) - set(other))


def test_a_prefix_that_no_mapping_can_add_gets_a_function(root):
    stored = ["norm.weight", "layers.0.norm.weight"]
    assert "rename=lambda name: 'net.' + name" in assert_advice_loads(root, stored, [f"net.{n}" for n in stored])


@pytest.mark.parametrize("options", [{"strict": False}, {"include": "net.*"}, {"rename": {"attn": "attention"}}])
def test_other_load_options_do_not_hide_the_suggestion(root, options):
    wanted = replaced(("^", "net."), ("attn", options.get("rename", {}).get("attn", "attn")))
    assert "'old.embed.weight'" in assert_advice_loads(root, replaced(("^", "old.")), wanted, **options)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (numbered(["mlp.w1", "mlp.w3"]), numbered(["mlp.gate", "mlp.up"])),
        (numbered(["mlp.w1"]), numbered(["mlp.gate", "mlp.up"])),
        (numbered(["layers.0.w", "layers.1.w"]), numbered(["layers.2.w", "layers.3.w"])),
        (numbered(["ema.w", "net.w"]), numbered(["model.w"])),
        (numbered(["old.w"]), {"new.w": np.zeros(3, "f4")}),
    ],
)
def test_nothing_is_suggested_that_could_load_the_wrong_tensor(root, stored, wanted):
    save_checkpoint(1, stored, save_checkpoint_path=root)
    assert "rename=" not in refusal(root, wanted)


def test_a_rename_that_settles_only_a_part_says_so(root):
    save_checkpoint(1, numbered(replaced(("layers", "h"))), save_checkpoint_path=root)
    model = blank(numbered(NAMES)) | {"value.bias": np.zeros(5, "f4")}
    assert "if 15 of them are the same" in (message := refusal(root, model))
    assert "it lacks 'value.bias' (see" in refusal(root, model, rename=advised(message))


def test_a_callback_gives_the_advice_under_its_own_option(root, tmp_path):
    save_checkpoint(1, numbered(replaced(("^", "module."))), save_checkpoint_path=root)
    model = blank(numbered(NAMES))

    def start(**options):
        callback = CheckpointCallback(tmp_path / "new", load_path=root, no_load_optim=True, **options)
        CallbackHandler([callback], model=[model]).on_train_begin(None, TrainerState(max_steps=1))
        callback.close()

    with pytest.raises(MismatchError, match="pass load_rename=") as caught:
        start()
    start(load_rename=advised(str(caught.value)))
    np.testing.assert_equal(model, numbered(NAMES))


@pytest.mark.parametrize("seed", range(20))
def test_any_word_that_is_replaced_in_all_names_is_found(root, seed):
    chooser = random.Random(seed)
    word = chooser.choice(["layers", "attn", "mlp", "q", "down", "embed", "weight"])
    other = ".".join(chooser.sample(["x", "y", "z"], chooser.randint(1, 3)))
    sides = [NAMES, replaced((rf"\b{word}\b", other), ("^", chooser.choice(["", "net."])))]
    assert_advice_loads(root, *chooser.sample(sides, 2))


@pytest.mark.parametrize("pattern", ["layers.{}.experts.{}.w", "w{}_{}.w"])
def test_a_hundred_thousand_names_take_seconds(pattern):
    names = [pattern.format(*divmod(number, 1000)) for number in range(100_000)]
    started = time.process_time()
    advice = suggest_rename({f"module.{name}": 0 for name in names}, dict.fromkeys(names, 0), names, None)
    assert advised(advice) == {"module": ""}
    assert time.process_time() - started < 5
