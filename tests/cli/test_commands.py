import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindformers_ckpt import Checkpointer, InvalidArgumentError, open_checkpoint
from mindformers_ckpt.cli import read_commands as looking
from mindformers_ckpt.cli import write_commands as changing
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.cli.options import read_size
from mindformers_ckpt.cli.terminal import size
from tests.convert.folders import llama_weights, stored, write_folder
from tests.offline.jobs import QKV, TRACKER, file_in, flip, model, save_on_four_ranks, save_whole
from tests.support.steps import save, steps_in, write_steps

COMMANDS = [*looking.COMMANDS, *changing.COMMANDS]


@pytest.fixture
def mfckpt(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, code=0):
        capsys.readouterr()
        assert run(list(map(str, arguments))) == code
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == (code > 1)
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out + err

    return call


def words(output):
    return [line.split() for line in output.splitlines()]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(mfckpt, command):
    output = mfckpt(command, "--help")
    assert f"    mfckpt {command} " in output and "--json" in output


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_path_is_one_line_and_a_json_object(mfckpt, tmp_path, command):
    more = {"diff": ["b"], "reshard": ["b"], "import-hf": ["b"], "export-hf": ["b", "--config-from", "typo"]}
    more["export-adapter"] = more["export-hf"]
    assert "typo" in mfckpt(command, "typo", *more.get(command, []), code=3)
    assert mfckpt(command, "typo", *more.get(command, []), "--json", code=3)["error"] == "CheckpointNotFoundError"
    assert "expected the path" in mfckpt(command, "", *more.get(command, []), code=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lsit", "No such command"),
        ("verify ckpt --al1", "mfckpt verify --help"),
        ("reshard ckpt", "dry run"),
        ("reshard ckpt out --tp two", "--tp"),
        ("reshard ckpt out --tp 0", "at least 1"),
        ("reshard ckpt out --dtype half", "unknown dtype"),
        ("reshard ckpt out --rename a", "OLD=NEW"),
        ("reshard ckpt out --layout none.yaml", "cannot read none.yaml"),
        ("prune ckpt --keep-last 0 --yes", "at least 1"),
        ("prune ckpt --keep-step 30 --yes", "no step 30"),
        ("reshard ckpt out --exclude typo", "--exclude 'typo' matches nothing"),
        ("reshard ckpt out --include shared --include typo", "--include 'typo' matches nothing"),
        ("reshard ckpt out --rename typo=b", "--rename finds no dotted part 'typo'"),
        ("reshard ckpt out --base ckpt", "--base would have no effect"),
        ("prune ckpt --keep-lowest loss=x", "loss=2"),
        ("export-hf ckpt out --config-from x --max-shard-size big", "not a size"),
    ],
)
def test_wrong_arguments(mfckpt, root, arguments, message):
    write_steps(root, 1)
    assert message in mfckpt(*arguments.split(), code=2)


def test_list_verify_and_rollback_mend_a_root(mfckpt, root):
    write_steps(root, 1, 2, 3)
    file_in(root, "*opt*", 3).unlink()
    flip(file_in(root, "*model*", 2))
    rows = words(mfckpt("list", root))[2:5]
    assert rows[1][:2] == [">", "2"] and rows[2][-2:] == ["missing", "files"]
    output = mfckpt("verify", root, "--all", code=1)
    assert [line[0] for line in words(output) if line[0].isupper()] == ["OK", "DAMAGED", "DAMAGED"]
    assert "'shared' in checkpoint-model-0000000-0000001.safetensors is damaged" in output
    assert "tracker was left" in mfckpt("rollback", root, 2, code=3)
    assert "now 1; it was 3" in mfckpt("rollback", root)
    assert mfckpt("rollback", root, "--json")["previous_step"] == 1
    assert mfckpt("verify", root, "--json")["ok"]
    assert mfckpt("list", root, "--json")["resume"]["step"] == 1
    (root / TRACKER).write_text("0")
    assert "no step to resume from" in mfckpt("list", root, code=1)


def test_inspect_draws_stages_and_ranks(mfckpt, root):
    output = mfckpt("inspect", save_on_four_ranks(root), "-i", "*layers.0.*qkv*")
    assert "Stage 1  decoder.layers 2-3, output_layer" in output
    assert [line[1] for line in words(output) if line[:1] == ["rank"]] == ["0", "1", "2", "3"]
    assert [QKV, "float32", "24x8", "2x1", "768", "B"] in words(output)


def test_nan_and_differences_set_the_exit_code_and_stay_valid_json(mfckpt, root):
    save_whole(root, {"w": np.array([np.nan, np.inf, 1]), "z": np.zeros(2)})
    save_whole(root.with_name("other"), {"w": np.array([1, np.inf, 3.0]), "z": np.zeros(3), "y": np.ones(1)})
    mfckpt("inspect", root)
    output = mfckpt("inspect", root, "--stats", code=1)
    assert ["w", "1", "1"] in words(output) and output.endswith("All zero, 1 tensor:\n  z\n")
    assert mfckpt("inspect", root, "--stats", "--json", code=1)["tensors"][0]["stats"]["nan"] == 1
    output = mfckpt("diff", root, "other", code=1)
    assert "z: 2 and 3" in output and "0 tensors equal, 1 changed, 2 unmatched" in output
    (change,) = mfckpt("diff", root, "other", "--json", code=1)["changed"]
    assert change == {"name": "w", "elements": 3, "differing": 2, "largest": 2, "not_finite": 1}


def test_reshard_takes_a_file_and_flags_that_override_it(mfckpt, root, tmp_path):
    save_whole(root, *model())
    (tmp_path / "layout.yaml").write_text("target_layout: {pp: 2, tp: 3}")
    assert "tp=3 does not divide" in mfckpt("reshard", root, "--layout", "layout.yaml", "--dry-run", code=1)
    assert "Fits" in mfckpt("reshard", root, "out", "--layout", "layout.yaml", "--tp", 2, "--dry-run")
    assert not (tmp_path / "out").exists()
    options = "--tp", 2, "--fsdp", 8, "--weights-only", "--dtype", "FP16", "--rename", "decoder=net", "-x", "*embed*"
    save_whole(tmp_path / "small", {name: weight % 100 for name, weight in model()[0].items()})
    assert "ranks 16-31" in mfckpt("reshard", "small", "out", "--layout", "layout.yaml", *options)
    assert open_checkpoint("out").tensors[QKV.replace("decoder", "net")].dtype == "float16"
    assert "Same: 17 tensors" in mfckpt("diff", "small", "out", "--rename", "decoder=net", "-x", "*embed*")


def test_hugging_face_there_and_back(mfckpt, tmp_path):
    write_folder(tmp_path / "hf", llama_weights())
    assert mfckpt("import-hf", "hf", "ckpt", "--tp", 2, "--json")["layout"]["world_size"] == 2
    done = mfckpt("export-hf", "ckpt", "back", "--config-from", "hf", "--max-shard-size", "10kB", "--json")
    assert done == {"out": str(tmp_path / "back")} and len(list(tmp_path.glob("back/*.safetensors"))) > 1
    assert "Same: 12 tensors" in mfckpt("diff", "hf", "back")
    assert "no checksums" in mfckpt("verify", "back")


def test_prune_deletes_only_with_yes(mfckpt, root):
    policy = "--keep-lowest", "loss=2", "--keep-highest", "loss", "--keep-step", 5, "--keep-every", 6
    with Checkpointer(root) as ckpt:
        for step, loss in enumerate([9, 1, 2, 3, 4, 5, 6, 7], 1):
            save(ckpt, step, metrics={"loss": loss}, blocking=True)
        assert "is being written by process" in mfckpt("rollback", root, 1, code=4)
    assert "Nothing was deleted" in mfckpt("prune", root, *policy)
    assert len(steps_in(root)) == 8
    assert mfckpt("prune", root, *policy, "--yes", "--json")["kept"] == steps_in(root) == [1, 2, 3, 5, 6, 8]
    assert "Nothing to remove" in mfckpt("prune", root, *policy)


def test_names_and_paths_print_as_text(mfckpt, tmp_path):
    (folder := tmp_path / "[bold]a:smile:\udcff").mkdir()
    names = ["[red]w[/red]", "[/oops]", ":smile:", "\x1b[2Jw\nnext"]
    save_file({name: np.zeros(1) for name in names}, tmp_path / "w.safetensors")
    shutil.move(tmp_path / "w.safetensors", folder)
    other = save_whole(tmp_path / "other", {"x": np.ones(1)})
    for output in (mfckpt("inspect", folder, "--tensors", "--stats"), mfckpt("diff", folder, other, code=1)):
        assert all(name in output for name in [*names[:3], r"\x1b[2Jw\nnext", r"[bold]a:smile:\udcff"])
        assert "\x1b" not in output
    assert mfckpt("diff", folder, other, "--json", code=1)["only_in_first"] == sorted(names)


def test_sizes():
    assert [size(n) for n in (0, 999, 1000, 999_999, 6 * 10**9)] == ["0 B", "999 B", "1.0 kB", "1.0 MB", "6.0 GB"]
    assert [read_size(text) for text in ("5GB", "1.5 gb", "2MiB", "300")] == [5 * 10**9, 15 * 10**8, 2 << 20, 300]
    with pytest.raises(InvalidArgumentError):
        read_size("1,5GB")


def test_an_export_follows_the_rules_of_the_import(mfckpt, tmp_path):
    hf = write_folder(tmp_path / "hf", llama_weights())
    (tmp_path / "job.yaml").write_text("checkpoint: {}\nconversion: {qkv: blocks, up_first: true}\n")
    (tmp_path / "other.yaml").write_text("checkpoint: {}\n")
    assert "no `conversion:` section" in mfckpt("import-hf", hf, "ckpt", "--rules", "other.yaml", code=2)
    mfckpt("import-hf", hf, "ckpt", "--rules", "job.yaml")
    assert open_checkpoint("ckpt").extra["hf_conversion"]["qkv"] == "blocks"
    export = "export-hf", "--config-from", hf
    assert "within its source" in mfckpt(*export, "ckpt/iteration_00000000", "ckpt/iteration_00000009", code=2)
    assert "--base would have no effect" in mfckpt(*export, "ckpt", "out", "--base", hf, code=2)
    assert "only with --merge-lora" in mfckpt(*export, "ckpt", "out", "--lora-alpha", 2, code=2)
    mfckpt(*export, "ckpt", "out")
    assert stored(tmp_path / "out") == stored(hf)
