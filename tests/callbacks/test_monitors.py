import json
import subprocess
import sys
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from mindformers_ckpt import InvalidArgumentError
from mindformers_ckpt.callbacks import (
    CallbackHandler,
    CheckpointCallback,
    LossCallback,
    MaxLogitsMonitor,
    TrainerCallback,
    TrainerState,
)
from mindformers_ckpt.callbacks import loss as loss_module
from tests.support.tensors import dtensor

GROUPS = {
    "metric_reduce_group": "dp",
    "metric_reduce_group_size": 2,
    "pp_metric_reduce_group": "pp",
    "pp_metric_reduce_group_size": 4,
    "has_last": False,
}


class Stage:
    def __init__(self, name, calls, logits=None, **config):
        self.name, self.calls, self.logits = name, calls, logits
        self.config = SimpleNamespace(
            **{"moe_router_enable_expert_bias": True, "mtp_loss_scaling_factor": 0.3, **config}
        )

    def get_gpt_transformer_config(self):
        return self.config

    def _update_expert_bias(self, *groups):
        self.calls.append(("bias", self.name, *groups))

    def get_load_balancing_loss(self, *groups, has_last):
        self.calls.append(("balance", self.name, *groups))
        return ms.Tensor(3.0) if has_last else None

    def get_index_loss(self, *groups, has_last):
        self.calls.append(("index", self.name, *groups))
        return ms.Tensor(1.0)

    def reset_model_temporary_tensors(self):
        self.calls.append(("reset", self.name))

    def get_mtp_loss(self, *groups):
        self.calls.append(("mtp", self.name, *groups))
        return ms.Tensor([4.0, 5.0])

    def get_max_attention_logit(self):
        return self.logits

    def reset_max_attention_logit(self):
        self.calls.append(("reset logits", self.name))


def state_at(step):
    return TrainerState(
        global_step=step, max_steps=50, global_batch_size=8, consumed_samples=8 * step, num_accumulation_steps=2
    )


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(loss_module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_the_line_is_mindformers(caplog, clock):
    callback = LossCallback(flops_per_sample=1e12)
    clock.now = 0.25
    given = {"loss": ms.Tensor([2.5]), "grad_norm": ms.Tensor(0.5), "lr_scheduler": lambda step: step / 1000}
    callback.on_step_end(None, state_at(3), model=[Stage("a", [])], **given, **GROUPS)
    assert caplog.messages == [
        "{ step:[    3/   50], consumed_samples: 24, global_batch_size: 8, loss:   2.500000, per_step_time:    250ms, "
        "load_balancing_loss:   1.500000, indexer_loss:   0.500000, mtp_1_loss:   2.000000, mtp_2_loss:   2.500000, "
        "lr: 2.000000e-03, grad_norm:   0.500000, throughput:  32.00T }"
    ]


@pytest.mark.parametrize("loss", [None, 1.0, float("nan")])
@pytest.mark.parametrize("step", [9, 10])
def test_upkeep_is_the_same_on_every_step_and_rank(caplog, loss, step):
    calls = []
    LossCallback(10).on_step_end(
        None, state_at(step), model=[Stage("a", calls), Stage("b", calls)], loss=loss, **GROUPS
    )
    assert calls == [
        ("bias", "a", "dp", 2),
        ("bias", "b", "dp", 2),
        ("balance", "a", "dp", 2, "pp", 4),
        ("index", "a", "dp", 2, "pp", 4),
        ("reset", "a"),
        ("reset", "b"),
        ("mtp", "a", "dp", 2),
    ]
    assert len(caplog.messages) == (step == 10)
    assert ("loss: N/A" in caplog.text) == (step == 10 and loss is None)


def test_the_models_config_and_release_are_respected(caplog):
    calls = []
    stage = Stage("a", calls, moe_router_enable_expert_bias=False, mtp_loss_scaling_factor=None)
    stage.get_index_loss = lambda: 7.0  # as in MindFormers 2.0
    LossCallback().on_step_end(None, state_at(1), model=SimpleNamespace(network=stage), loss=1.0)
    assert [call[0] for call in calls] == ["balance", "reset", "mtp"]
    assert "indexer_loss:   3.500000" in caplog.text and "mtp" not in caplog.text


@pytest.mark.parametrize(
    ("loss", "shown"),
    [
        (float("nan"), "nan"),
        (ms.Tensor(float("inf")), "inf"),
        (ms.Tensor(1.5, ms.bfloat16), "1.5"),
        ([1.0, 2.0], "1.5"),
    ],
    ids=["nan", "inf", "bfloat16", "list"],
)
def test_odd_losses_instant_steps_and_bare_models(caplog, clock, tmp_path, loss, shown):
    callback = LossCallback(flops_per_sample=1, jsonl_path=tmp_path / "log")
    callback.on_step_end(None, state_at(1), model=ms.nn.Dense(1, 1), loss=loss)
    assert caplog.messages[0].split("loss:")[1].strip().startswith(shown)
    assert "per_step_time:      0ms, grad_norm: NaN" in caplog.text
    assert json.loads((tmp_path / "log").read_text())["loss"] == (1.5 if shown == "1.5" else None)


@pytest.mark.parametrize(
    "rate", [0.05, ms.nn.ExponentialDecayLR(0.2, 0.5, 1), [0.2, 0.1, 0.05, 0.025]], ids=["constant", "schedule", "list"]
)
def test_the_rate_shown_is_the_one_that_the_step_used(caplog, rate):
    optimizer = ms.nn.SGD(ms.nn.Dense(1, 1).trainable_params(), rate)
    LossCallback().on_step_end(None, state_at(3), optimizer=optimizer, loss=1.0)
    assert "lr: 5.000000e-02" in caplog.text


def attention_stages(calls):
    heads = dtensor("unused", np.array([9.0], "f4"), (2,), (2,), (0,), (0, 1))
    logits = [None, {"layers.0": ms.Tensor([1.0, 2.0])}, {}, {"layers.3": heads}]
    return [ms.nn.Dense(1, 1), *(Stage(number, calls, found) for number, found in enumerate(logits))]


def test_max_logits_cover_all_local_stages_together(caplog):
    MaxLogitsMonitor().on_step_end(None, state_at(2), model=attention_stages([]))
    tails = ["layers.0: [1, 2]", "layers.3: [9]", "mean: 4", "max: 9"]
    assert caplog.messages == [f"step:[    2/   50] max_attention_logit/{tail}" for tail in tails]


@pytest.mark.parametrize("arguments", [(3, True), (1, False)])
def test_every_stage_is_reset_on_steps_that_are_not_logged(caplog, arguments):
    calls = []
    MaxLogitsMonitor(*arguments).on_step_end(None, state_at(2), model=attention_stages(calls))
    assert calls == [("reset logits", number) for number in range(4)]
    assert caplog.messages == []


def scalars_in(folder):
    found = {}
    for file in folder.iterdir():
        data = file.read_bytes()
        while data:  # a length and its checksum, then an event and its checksum
            length = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return found


def test_numbers_go_to_json_lines_and_tensorboard(tmp_path):
    outputs = {"jsonl_path": tmp_path / "new" / "log.jsonl", "tensorboard_dir": tmp_path / "board"}
    handler = CallbackHandler([LossCallback(**outputs), MaxLogitsMonitor(**outputs)], model=attention_stages([]))
    handler.on_step_end(None, state_at(1), loss=2.5)
    with outputs["jsonl_path"].open("a") as file:
        file.write('{"step": 2, "lo')
    handler.on_step_end(None, state_at(2), loss=1.5)
    handler.on_train_end(None, state_at(2))
    lines = outputs["jsonl_path"].read_text().splitlines()
    first, logits, second, _ = map(json.loads, lines[:2] + lines[3:])
    assert (first["step"], first["loss"], first["mtp-2-loss"], second["loss"]) == (1, 2.5, 2.5, 1.5)
    assert logits["max_attention_logit/layers.0"] == [1, 2]
    scalars = scalars_in(tmp_path / "board")
    assert (scalars["loss", 1], scalars["loss", 2], scalars["max_attention_logit/max", 2]) == (2.5, 1.5, 9)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LossCallback(0), "log_interval"),
        (lambda: LossCallback(json_path="x"), "nearest valid one is 'jsonl_path'"),
        (lambda: MaxLogitsMonitor(-1), "step_interval"),
        (lambda: MaxLogitsMonitor(enable_logging="maybe"), "enable_logging"),
        (lambda: CallbackHandler(["LossCallback"]), "not a callback"),
        (lambda: CallbackHandler().call_event("on_step_ends", None, None), "'on_step_end'"),
        (lambda: TrainerState.load_from_dict({"globalstep": 1}), "'global_step'"),
    ],
)
def test_wrong_arguments(build, message):
    with pytest.raises(InvalidArgumentError, match=message):
        build()


def test_the_handler_has_mindformers_call_shape(root):
    class Echo(TrainerCallback):
        def on_epoch_end(self, args, state, **kwargs):
            return args, state, kwargs

    handler = CallbackHandler([CheckpointCallback(root), Echo, LossCallback], "m", "train", "eval", "opt", "lr")
    assert handler.callback_list == "LossCallback\nCheckpointCallback\nEcho"  # the bias moves before it is saved
    shared = {"model": "m", "train_dataset": "train", "eval_dataset": "eval", "optimizer": "opt", "lr_scheduler": "lr"}
    assert handler.on_epoch_end("args", "state", more=1) == ("args", "state", {**shared, "more": 1})
    assert isinstance(handler.pop_callback(Echo), Echo) and handler.pop_callback(Echo) is None
    handler.remove_callback(handler.callbacks[0])
    assert handler.callback_list == "CheckpointCallback"
    assert TrainerState.load_from_dict(state_at(3).save_to_dict()) == state_at(3)


@pytest.mark.slow
def test_lines_show_once_with_or_without_set_up_and_without_mindformers(tmp_path):
    script = """
import logging, sys
from mindformers_ckpt.callbacks import LossCallback, TrainerState
callback = LossCallback()
callback.on_step_end(None, TrainerState(), loss=1.25)
logging.basicConfig()
callback.on_step_end(None, TrainerState(), loss=2.25)
assert "mindformers" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [(done.stdout + done.stderr).count(loss) for loss in ("1.250000", "2.250000")] == [1, 1]
