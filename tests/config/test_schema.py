import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mindformers_ckpt import InvalidArgumentError
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerCallback, build_callbacks
from mindformers_ckpt.config.loading import MAX_BYTES
from mindformers_ckpt.config.schema import load_config
from tests.support.environments import mindformers_path

SAMPLE = Path(__file__).with_name("job.yaml")
TEXT = SAMPLE.read_text()


def load(tmp_path, data):
    (tmp_path / "job.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config(tmp_path / "job.yaml")


def test_one_file_holds_every_section():
    config = load_config(SAMPLE)
    checkpoint = config.checkpoint
    assert (checkpoint.save_max, checkpoint.async_save, checkpoint.remove_redundancy) == (2, True, False)
    assert (checkpoint.keep_every, checkpoint.save_interval_seconds) == (5000, 1800.5)
    assert (config.target_layout.pp, config.target_layout.tp, config.conversion.qkv) == (2, 4, "blocks")
    assert load_config(yaml.safe_load(TEXT)) == config


def test_callbacks_are_built_once_each_in_a_safe_order():
    loss, checkpoint, monitor = build_callbacks(SAMPLE)
    assert (loss.options.log_interval, monitor.step_interval) == (10, 50)
    assert checkpoint.options == load_config(SAMPLE).checkpoint


def test_callbacks_of_ones_own():
    class Upload(TrainerCallback):
        def __init__(self, bucket):
            self.bucket = bucket

    config = {"callbacks": [{"type": "Upload", "bucket": "b"}, {"type": "MaxLogitsReset"}]}
    _, upload, reset = build_callbacks(config, custom=[Upload])
    assert (upload.bucket, reset.enable_logging) == ("b", False)
    with pytest.raises(InvalidArgumentError, match="nearest valid one is 'bucket'"):
        build_callbacks({"callbacks": [{"type": "Upload", "buckit": "b"}]}, custom=[Upload])
    with pytest.raises(InvalidArgumentError, match="nearest valid one is 'LossCallback'"):
        build_callbacks({"callbacks": [{"type": "LossCalback"}]})


@pytest.mark.mindspore
def test_the_wheels_own_configs_are_read_whole():
    files = [
        file
        for file in mindformers_path("2.1.0").glob("configs/**/*.yaml")
        if b"checkpoint:" in file.read_bytes().splitlines()
    ]
    assert len(files) == 5
    for file in files:
        (checkpoint,) = [one for one in build_callbacks(file) if isinstance(one, CheckpointCallback)]
        section = yaml.safe_load(file.read_bytes())["checkpoint"]
        assert {key: getattr(checkpoint.options, key) for key in section} == section


@pytest.mark.parametrize(
    "variant",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("save_max: 2", 'save_max: "2"').replace("1800.5", "'1800.5'").replace("steps: 1000", "steps: 1e3"),
        TEXT.replace("true", '"True"').replace("false", "'FALSE'"),
        TEXT.replace("true", "yes").replace("5000", "5_000"),
        "defaults: &defaults {save_max: 2, prefix: other}\n" + TEXT.replace("save_max: 2", "<<: *defaults"),
    ],
    ids=["bom", "utf-16", "crlf", "quoted numbers", "quoted booleans", "yaml 1.1", "merge key"],
)
def test_files_as_people_save_them(tmp_path, variant):
    assert load(tmp_path, variant) == load_config(SAMPLE)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))
REFUSED = [
    (TEXT.replace("save_max", "max_save"), "unknown key 'max_save'"),
    (TEXT.replace("save_max", "Save_Max"), r"nearest valid one is 'save_max' \(in `checkpoint`\)"),
    (TEXT.replace("keep_every", "keep_evry"), "nearest valid one is 'keep_every'"),
    (TEXT.replace("log_interval", "interval"), r"callbacks\[1\]: unknown key 'interval'.*'log_interval'"),
    (TEXT.replace("\ncheckpoint:", "\ncheckpoints:"), "nearest valid one is 'checkpoint'"),
    (TEXT.replace("\ncallbacks:", "\nCallbacks:"), "nearest valid one is 'callbacks'"),
    (TEXT.replace("  save_max", "save_max").replace("\n  save_i", "\nx:\n  save_i"), "`save_max` belongs under"),
    (TEXT.replace("qkv: blocks", "qkv: block"), "nearest valid one is 'blocks'"),
    (TEXT.replace("tp: 4", "tp: four"), "whole number at `target_layout.tp`, not 'four'"),
    (TEXT.replace("save_max: 2", "save_max: 010"), "not '010'"),
    (TEXT.replace("save_max: 2", "save_max: -1"), r">= 1 - at `checkpoint.save_max`"),
    (TEXT.replace("prefix: qwen3", "prefix: no"), "put it in quotes"),
    (TEXT.replace("prefix: qwen3", "prefix: ../up"), "path separator"),
    (TEXT.replace("prefix: qwen3", "save_max: 9"), "line 11: the key 'save_max' is already on line 7"),
    (TEXT.replace("save_max: 2", "save_max:\xa02"), "Line 7 has a no-break space"),
    (TEXT.replace("  save_max", "\tsave_max"), "Line 7 has a tab"),
    (TEXT.replace("MaxLogitsMonitor\n    step_interval: 50", "DropIn"), "lists CheckpointCallback twice"),
    ("callbacks: [LossCallback]", "needs a `type`"),
    (TEXT.replace("LossCallback", "losscallback."), "nearest valid one is 'LossCallback'"),
    ("", "expected sections"),
    ("- a list", "expected sections"),
    ("checkpoint: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ("checkpoint: {prefix: caf\xe9}".encode("latin-1"), "not UTF-8"),
    ("#" * MAX_BYTES + "\n", "more than the limit"),
    ("[" * 100_000, "nested more than"),
    (CHAIN, "nested more than"),
    (LAUGHS, "once aliases are expanded"),
    ("a: &a [*a]", "contains it"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=range(len(REFUSED)))
def test_mistakes_name_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(InvalidArgumentError, match=rf"job\.yaml.*{message}"):
        load(tmp_path, text)


def test_a_missing_file_and_empty_sections(tmp_path):
    with pytest.raises(InvalidArgumentError, match="cannot read"):
        load_config(tmp_path / "absent.yaml")
    assert load(tmp_path, "training: {}\ncallbacks:\n").checkpoint is None
    with pytest.raises(InvalidArgumentError, match="needs a save_path"):
        build_callbacks({"checkpoint": None})


@given(
    at=st.integers(0, len(TEXT)),
    cut=st.integers(0, 12),
    insert=st.text("\n :-[]{}&*!?|>'\"#%<=.01ax", max_size=5) | st.sampled_from([" !!int ", " !!bool ", " !!set "]),
)
def test_any_edit_is_read_or_clearly_refused(tmp_path, at, cut, insert):
    try:
        config = load(tmp_path, TEXT[:at] + insert + TEXT[at + cut :])
    except InvalidArgumentError as error:
        assert "job.yaml" in str(error)
    else:
        assert config.checkpoint is None or type(config.checkpoint.async_save) is bool


@pytest.mark.slow
def test_reading_a_config_never_imports_mindspore():
    script = "import sys; from mindformers_ckpt.config.schema import load_config; load_config(sys.argv[1])"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'mindspore' not in sys.modules", SAMPLE], check=True)


@pytest.mark.parametrize("data", [{"load_checkpoint": ""}, {"remove_redundancy": True}, {"runner_config": {}}], ids=str)
def test_a_graph_mode_file_is_named_as_such(data):
    with pytest.raises(InvalidArgumentError, match=r"graph mode.*PyNative"):
        load_config({"seed": 0, **data})
