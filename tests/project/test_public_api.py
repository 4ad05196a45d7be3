"""What an editor shows of the public names: keywords, types, and docstrings whose examples run."""

import doctest
import inspect
import re
import typing

import msgspec
import pytest
from safetensors.numpy import save_file

import mindformers_ckpt
from mindformers_ckpt import Checkpointer, DamagedCheckpointError, MismatchError, callbacks, offline, open_checkpoint
from mindformers_ckpt.config.callback_options import CheckpointOptions
from tests.support.ranks import outcomes
from tests.support.steps import folder, resume, save, state
from tests.support.training import build

EXPORTED = {
    name: getattr(package, name) for package in (mindformers_ckpt, callbacks, offline) for name in package.__all__
}
PUBLIC = {name: value for name, value in EXPORTED.items() if inspect.isclass(value) or inspect.isfunction(value)}


def members(value):
    methods = vars(value).items() if inspect.isclass(value) else [("", value)]
    return [
        method for name, method in methods if inspect.isfunction(method) and (name == "__init__" or name[:1] != "_")
    ]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_has_a_docstring_whose_example_runs(name, tmp_path, monkeypatch):
    value = PUBLIC[name]
    assert value.__doc__ and not value.__doc__.startswith(f"{name}(")
    assert inspect.isclass(value) or ">>>" in value.__doc__
    for number, test in enumerate(test for test in doctest.DocTestFinder().find(value, name) if test.examples):
        (top := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(top)
        stages, optimizer = build([1, 1])
        with Checkpointer("saved") as ckpt:
            for step in (1, 2):
                ckpt.save(step, stages, optimizer)
        (top / "hf-model").mkdir()
        (top / "hf-model/config.json").write_text("{}")
        save_file({p.name: p.asnumpy() for s in stages for p in s.get_parameters()}, "hf-model/model.safetensors")
        (top / "rules.yaml").write_text("family: none\nkeep: '*'\n")
        test.globs = EXPORTED | {"offline": offline, "stages": stages, "optimizer": optimizer}
        doctest.DebugRunner().run(test)


@pytest.mark.parametrize(
    "name", [name for name, value in PUBLIC.items() if not issubclass(type(value), type(typing.Protocol))]
)
def test_every_type_in_a_signature_is_exported(name):
    if name in ("Source", "Store", "PosixStore", "Location", "SaveHandle"):  # their other methods serve the engine
        calls = [call for call in members(PUBLIC[name]) if call.__name__ in ("read", "names", "wait", "done")]
    else:
        calls = [call for call in members(PUBLIC[name]) if call.__name__ != "start"]  # which only `install` calls
    for call in calls:
        used = set(re.findall(r"mindformers_ckpt[\w.]*\.(\w+)", str(inspect.signature(call))))
        assert used <= EXPORTED.keys(), call


def test_the_callbacks_keywords_are_the_keys_of_the_yaml_with_their_defaults():
    keywords = inspect.signature(callbacks.install).parameters
    assert keywords.keys() >= set(CheckpointOptions.__struct_fields__)
    given, from_yaml = callbacks.CheckpointCallback("root").options, CheckpointOptions(save_path="root")
    assert msgspec.structs.replace(given, save_max=5) == from_yaml  # MindFormers has two defaults for that one


def test_an_error_carries_its_step_rank_file_and_tensor_to_every_rank(root):
    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            save(ckpt, 7).wait()
            if group.rank == 1:
                (file,) = folder(root, 7).glob("*opt-0000001*")
                file.write_bytes(file.read_bytes()[:-1] + b"\xff")
            return mindformers_ckpt.load_checkpoint(root, *state(0, group.rank), group=group)

    for error in outcomes(2, body):
        assert isinstance(error, DamagedCheckpointError)
        assert (error.step, error.file) == (7, str(next(folder(root, 7).glob("*opt-0000001*"))))
        assert error.tensor in open_checkpoint(root).names() and error.rank in (0, 1)


def test_a_misfit_names_its_tensor(root):
    with Checkpointer(root) as ckpt:
        save(ckpt, 7)
        with pytest.raises(MismatchError) as raised:
            ckpt.resume(*state(0, size=3))
        assert resume(ckpt).step == raised.value.step == 7
    assert raised.value.tensor == "layers.0.w"
