"""Following the advice in an error works.

Each case sets a scene in an empty working directory, and returns an attempt that checks its own result. The bare
attempt must be refused with the advice. It is then made again with each remedy, which is the attempt's keywords.
"""

import json
import shutil
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import mindspore as ms
import numpy as np
import pytest
from safetensors.numpy import save_file

from mindformers_ckpt import (
    Checkpointer,
    CheckpointError,
    Conversion,
    Rule,
    export_hf,
    load_checkpoint,
    load_hf_checkpoint,
    mark_fused,
    mark_padded,
    mark_sharded,
    offline,
    open_checkpoint,
    renumber_layers,
)
from mindformers_ckpt.callbacks import (
    CallbackHandler,
    CheckpointCallback,
    TrainerCallback,
    TrainerState,
    build_callbacks,
)
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.config.schema import load_config
from tests.callbacks.toys import Job
from tests.convert import folders
from tests.convert.folders import EMBEDDING, HEAD, LLAMA, QKV, imported, llama_weights, stored, write_folder
from tests.support import steps
from tests.support.disks import WatchedDisk
from tests.support.ranks import run_ranks
from tests.support.tensors import parameter
from tests.support.training import Stage

CASES = []
TIED = LLAMA | {"tie_word_embeddings": True}
UNTIED = Conversion(config={"tie_word_embeddings": False})
STEP_1, TRACKER = "run/iteration_00000001", Path("run/latest_checkpointed_iteration.txt")


def advises(advice, *remedies):
    def register(scene):
        CASES.extend(pytest.param(scene, advice, one, id=f"{scene.__name__}-{n}") for n, one in enumerate(remedies))
        return scene

    return register


def full(value, size=4, dtype="f4"):
    return np.full(size, value, dtype)


def save(weights, optimizer=None, root="run", step=1, **options):
    with Checkpointer(root, overwrite=True) as ckpt:
        ckpt.save(step, weights, optimizer, **options)


def resume(weights, optimizer=None, root="run", **options):
    with Checkpointer(root) as ckpt:
        return ckpt.resume(weights, optimizer, **options)


def resuming(weights, optimizer=None, **fixed):
    """An attempt after which the weight `w` is all ones."""

    def attempt(**options):
        resume(weights, optimizer, **fixed | options)
        assert (weights["w"] == 1).all()

    return attempt


def mfckpt(*arguments):
    with redirect_stderr(StringIO()) as errors:
        code = run(list(map(str, arguments)))
    if code:
        raise CheckpointError(errors.getvalue())


def command(*arguments, then):
    """An attempt by `mfckpt`, whose remedies give further arguments, or the content of a rules file."""

    def attempt(more=(), rules=None):
        Path("rules.yaml").write_text(json.dumps(rules))
        mfckpt(*arguments, *more, *["--rules", "rules.yaml"] * bool(rules))
        assert then()

    return attempt


def starting(weights, optimizer=None, *, steps_done=0, **fixed):
    """An attempt by a callback, after which the weight `w` is all ones."""

    def attempt(**options):
        callback, state = CheckpointCallback(**{"save_path": "new"} | fixed | options), TrainerState(max_steps=9)
        CallbackHandler([callback], model=[weights], optimizer=optimizer).on_train_begin(None, state)
        callback.close()
        assert (weights["w"] == 1).all() and state.global_step == steps_done

    return attempt


def folder(weights=None, config=LLAMA, name="hf", **options):
    return write_folder(Path(name), llama_weights() if weights is None else weights, config, **options)


def exporting(expected, **fixed):
    def attempt(**options):
        out = export_hf("run", "out", **{"config_from": "hf"} | fixed | options)
        assert folders.arrays(out).keys() >= expected.keys()
        np.testing.assert_equal({name: folders.arrays(out)[name] for name in expected}, expected)

    return attempt


def importing(path="hf"):
    def attempt(**options):
        load_hf_checkpoint(path, model := {EMBEDDING: np.zeros((101, 16), "f4")}, include=EMBEDDING, **options)
        np.testing.assert_equal(model[EMBEDDING], llama_weights()["model.embed_tokens.weight"])

    return attempt


def after(prepare, attempt):
    """For advice to do something first, whose remedy is `first=True`."""

    def both(first=False, **options):
        if first:
            prepare()
        attempt(**options)

    return both


FIRST = {"first": True}


# Loads


@advises("pass cast=True", {"cast": True})
def a_narrower_model():
    save({"w": full(1)})
    return resuming({"w": full(0, dtype="f2")})


@advises("pass load_cast=True", {"load_cast": True})
def a_narrower_model_under_a_callback():
    save({"w": full(1)})
    return starting({"w": full(0, dtype="f2")}, load_path="run", no_load_optim=True)


@advises("use a wider type", {"dtype": "f4"})
def a_cast_that_overflows():
    save({"w": full(1e6)})

    def attempt(dtype="f2"):
        resume(weights := {"w": full(0, dtype=dtype)}, cast=True)
        assert (weights["w"] == 1e6).all()

    return attempt


@advises("pass weights_only=True, or give a step that does", {"weights_only": True}, {"path": "whole"})
def no_optimizer_state():
    save({"w": full(1)})
    save({"w": full(1)}, {"adam_m.w": full(1)}, "whole")
    return resuming({"w": full(0)}, {"adam_m.w": full(0)}, root="new", path="run")


@advises("pass no_load_optim=True", {"no_load_optim": True})
def no_optimizer_state_under_a_callback():
    save({"w": full(1)})
    return starting({"w": full(0)}, {"adam_m.w": full(0)}, load_path="run")


@advises("records no step, so it cannot be resumed; pass weights_only=True", {"weights_only": True})
def a_folder_with_no_step():
    folder({"w": full(1)}, {})
    return resuming({"w": full(0)}, path="hf")


SETTLING = ({"rename": {"old": "new"}}, {"exclude": ["old", "new"]}, {"strict": False})


@advises("(see `rename`, `exclude` and strict=False)", *SETTLING)
def names_that_differ():
    save({"w": full(1), "old": full(2)})
    return resuming({"w": full(0), "new": full(0)})


CALLBACK_SETTLING = [{f"load_{name}": value for name, value in remedy.items()} for remedy in SETTLING]


@advises("(see `load_rename`, `load_exclude` and load_strict=False)", *CALLBACK_SETTLING)
def names_that_differ_under_a_callback():
    save({"w": full(1), "old": full(2)})
    return starting({"w": full(0), "new": full(0)}, load_path="run", no_load_optim=True)


@advises("(see load_rename, load_exclude and load_strict)", *CALLBACK_SETTLING)
def names_that_differ_in_a_base():
    save({"w": full(1), "old": full(2)})
    return starting({"w": full(0), "new": full(0)}, base_load_path="run")


@advises("first rewrite it with offline.reshard and rename=lambda name: 'net.' + name", FIRST)
def a_prefix_that_a_callback_cannot_add():
    save({"w": full(1), "a.w": full(1)}, root="old")
    shutil.copytree("old", "run")
    weights = {"net.w": full(0), "net.a.w": full(0)}

    def rewrite():
        shutil.rmtree("run")
        offline.reshard("old", "run", rename=lambda name: "net." + name)

    def attempt():
        callback = CheckpointCallback("new", load_path="run", no_load_optim=True)
        CallbackHandler([callback], model=[weights]).on_train_begin(None, TrainerState(max_steps=1))
        callback.close()
        assert weights["net.w"].all()

    return after(rewrite, attempt)


@advises("use a function to add a prefix", {"rename": lambda name: f"net.{name}"})
def an_empty_key():
    save({"w": full(1)})

    def attempt(rename=None):
        resume(weights := {"net.w": full(0)}, rename=rename or {"": "net"})
        assert weights["net.w"].all()

    return attempt


@advises("Untie them, or leave one out with `exclude`", {"exclude": "head"}, {"is_tied": False})
def tied_here_and_apart_there():
    save({"w": full(1), "head": full(2)})

    def attempt(is_tied=True, **options):
        resuming({"w": (weight := full(0)), "head": weight if is_tied else full(0)})(**options)

    return attempt


def save_copies_that_differ(is_marked=False, **options):
    def on_rank(group):
        own = parameter(full(group.rank), "own")
        with Checkpointer("run", group=group, overwrite=True) as ckpt:
            extra = {"seed": group.rank} if options.get("in_extra") else None
            own = {} if extra else {"own": mark_sharded(own, (8,), (2,), (0,)) if is_marked else own}
            ckpt.save(1, {"w": full(1), **own}, extra=extra)

    run_ranks(2, on_rank)


@advises("or leave it out with `exclude`)", {"exclude": "own"})
def copies_that_differ():
    save_copies_that_differ()
    return resuming({"w": full(0), "own": full(0)})


@advises("or pass exclude='extra.seed'", {"exclude": "extra.seed"})
def extra_that_differs():
    save_copies_that_differ(in_extra=True)
    return resuming({"w": full(0)}, extra={"seed": 0})


@advises("or pass load_exclude='extra.seed'", {"load_exclude": "extra.seed"})
def extra_that_differs_under_a_callback():
    save_copies_that_differ(in_extra=True)
    return starting({"w": full(0)}, load_path="run", extra={"seed": 0}, steps_done=1)


@advises("name the rank", {"rank": 1})
def reading_copies_that_differ():
    save_copies_that_differ()
    return lambda **options: np.testing.assert_equal(open_checkpoint("run").read("own", **options), full(1))


def fused():
    return mark_fused(parameter(full(0), "w"), (2, 2), 1)


@advises("declare that here too, with mark_fused", {"is_marked": True})
def fused_only_there():
    save({"w": mark_fused(parameter(full(1), "w"), (2, 2), 1)})

    def attempt(is_marked=False):
        resume({"w": (weight := fused() if is_marked else parameter(full(0), "w"))})
        assert weight.asnumpy().all()

    return attempt


@advises("load it unmarked on the layout that saved it, then mark it and save", FIRST)
def fused_only_here():
    save({"w": full(1)})

    def mark_and_save():
        with Checkpointer("run") as ckpt:
            ckpt.resume(weights := {"w": parameter(full(0), "w")})
            mark_fused(weights["w"], (2, 2), 1)
            ckpt.save(2, weights)

    def attempt():
        resume({"w": (weight := fused())})
        assert weight.asnumpy().all()

    return after(mark_and_save, attempt)


def optimizer_of(rates):
    weights = [parameter(full(1), name) for name in ("w", "v")]
    groups = [{"params": [weight], "lr": rate} for weight, rate in zip(weights, rates, strict=False)]
    optimizer = ms.nn.SGD(groups if rates[1:] else [{"params": weights, "lr": rates[0]}])
    return {weight.name: weight for weight in weights}, optimizer


@advises("Give them groups of their own, or leave one out", {"rates": (0.5, 0.5)}, {"exclude": "learning_rate*.v"})
def rates_that_have_moved_apart():
    weights, optimizer = optimizer_of((0.5, 0.5))
    with Checkpointer("run") as ckpt:
        ckpt.resume(weights, optimizer)
        for rate, value in zip(optimizer.learning_rate, (0.25, 0.125), strict=True):
            rate.set_data(ms.Tensor(value, ms.float32))
        ckpt.save(1, weights, optimizer)

    def attempt(rates=(0.5,), **options):
        weights, optimizer = optimizer_of(rates)
        resume(weights, optimizer, **options)
        assert optimizer.learning_rate[0].item() == 0.25

    return attempt


@advises("give None in its place", {"table": None})
def extra_of_another_shape():
    save({"w": full(1)}, extra={"table": full(7, 2)})
    return lambda **extra: np.testing.assert_equal(
        resume({"w": full(0)}, extra={"table": full(0)} | extra).extra["table"], full(7, 2)
    )


@advises("(pass cast=True to convert)", {"cast": True})
def narrower_extra():
    save({"w": full(1)}, extra={"table": full(7)})
    return resuming({"w": full(0)}, extra={"table": full(0, dtype="f2")})


@advises("has no state for extra 'ema' (see `exclude` and strict=False)", {"exclude": "extra.ema"}, {"strict": False})
def new_extra():
    save({"w": full(1)})
    return resuming({"w": full(0)}, extra={"ema": full(0)})


@advises("['new'] (see `exclude` and strict=False)", {"exclude": "extra.ema"}, {"strict": False})
def a_new_part_of_extra():
    save({"w": full(1)}, extra={"ema": {"old": full(1)}})
    return resuming({"w": full(0)}, extra={"ema": {"new": full(0)}})


def save_on_a_base_that_then_moves():
    model = {name: parameter(value, name, name == QKV) for name, value in imported(folder(name="base")).items()}
    with Checkpointer("run", base="base") as ckpt:
        ckpt.save(1, model, trainable_only=True)
    Path("base").rename("hf")


@advises("If the base has moved, pass `base`", {"base": "hf"})
def a_base_that_has_moved():
    save_on_a_base_that_then_moves()

    def attempt(**options):
        load_checkpoint("run", weights := {EMBEDDING: np.zeros((101, 16), "f4")}, **options)
        assert weights[EMBEDDING].all()

    return attempt


@advises("If the base has moved, pass --base", {"more": ["--base", "hf"]})
def a_base_that_has_moved_before_an_export():
    save_on_a_base_that_then_moves()
    return command("export-hf", "run", "out", "--config-from", "hf", then=lambda: stored("out") == stored("hf"))


@advises("If the base has moved, pass --base", {"more": ["--base", "hf"]})
def a_base_that_has_moved_before_a_reshard():
    save_on_a_base_that_then_moves()
    return command("reshard", "run", "out", "--with-base", then=lambda: EMBEDDING in open_checkpoint("out").tensors)


# Roots


@advises("Give the folder of a step, or mend it with `mfckpt rollback`", {"path": STEP_1}, FIRST)
def a_broken_tracker():
    save({"w": full(1)})
    TRACKER.write_text("?")
    return after(lambda: mfckpt("rollback", "run"), lambda path="run": open_checkpoint(path).read("w"))


@advises("see `mfckpt rollback`", FIRST)
def pruning_with_a_broken_tracker():
    steps.write_steps("run", 1, 2)
    TRACKER.write_text("?")
    prune = command("prune", "run", "--keep-last", 1, "--yes", then=lambda: steps.steps_in(Path("run")) == [2])
    return after(lambda: mfckpt("rollback", "run"), prune)


@advises("give its root", {"path": "run"})
def pruning_one_step():
    steps.write_steps("run", 1, 2)
    return lambda path=STEP_1: mfckpt("prune", path, "--keep-last", 1)


@advises("give its root, or leave the step out", {"path": "run"}, {"step": None})
def two_steps_for_one_rollback():
    steps.write_steps("run", 1, 2, 3)
    return lambda path=STEP_1, step=2: np.testing.assert_equal(offline.rollback(path, step).step, step or 1)


def save_diverged():
    with Checkpointer("run") as ckpt:
        ckpt.save(1, {"w": full(1), "bad": full(np.nan)})


@advises("To load that step all the same, give its own folder", {"path": STEP_1})
def only_a_diverged_step():
    save_diverged()
    return resuming({"w": full(0), "bad": full(0)})


@advises("or resume once with that step's folder as the path", {"path": STEP_1})
def a_rollback_to_a_diverged_step():
    save_diverged()
    return lambda path=None: resuming({"w": full(0), "bad": full(0)})(path=path) if path else offline.rollback("run", 1)


@advises("looks like a checkpoint", {"path": "run/older"}, {"is_moved": True})
def a_checkpoint_deeper_in_the_root():
    save({"w": full(1)}, root="run/older")

    def attempt(is_moved=False, **options):
        if is_moved:
            Path("run/older").rename("older")
        assert bool(resume({"w": full(0)}, **options)) != is_moved

    return attempt


@advises(
    "Call resume() first, choose another folder, or pass overwrite=True", FIRST, {"root": "new"}, {"overwrite": True}
)
def another_run_in_the_root():
    steps.write_steps("run", 5)

    def attempt(first=False, root="run", **options):
        with Checkpointer(root, **options) as ckpt:
            if first:
                steps.resume(ckpt)
            steps.save(ckpt, 6)
        assert steps.resumed(root).step == 6

    return attempt


def training(to_step, **fixed):
    """An attempt to train up to a step, and to find that step the latest."""

    def attempt(**options):
        options = {"save_path": "run", "save_interleaved_steps": 1} | fixed | options
        Job([CheckpointCallback(**options)], to_step).run()
        assert open_checkpoint(options["save_path"]).step == to_step

    return attempt


@advises(
    "Set auto_resume=True, choose another folder", {"auto_resume": True}, {"save_path": "new"}, {"overwrite": True}
)
def another_run_in_the_root_under_a_callback():
    training(2)()
    return training(3)


@advises("To go back, first run `mfckpt rollback", {"load_path": "run"}, FIRST, {"overwrite": True})
def a_load_path_that_the_run_has_left_behind():
    training(2)()
    return after(lambda: mfckpt("rollback", "run", 1), training(3, load_path=STEP_1))


@advises("has gone on from there to step 2. To carry on", {"load_path": "run"}, {"overwrite": True})
def a_kept_step_that_the_run_has_left_behind():
    training(1)()
    training(1, overwrite=True, keep_steps=[1])()
    kept = next(Path("run").glob("kept_*"))
    training(2, load_path=kept)()
    return training(3, load_path=kept)


@advises("remove one of the two", {"no_save_optim": False}, {"load_path": None})
def resuming_with_no_optimizer_state():
    return training(1, load_path="run", no_save_optim=True)


@advises("Save to another folder, with auto_resume=True", {"save_path": "new", "auto_resume": True})
def load_options_for_the_own_root():
    training(2)()
    return training(3, load_path="run", load_cast=True)


@advises("give this directory as load_path, and save to another", {"load_path": "run", "save_path": "new"})
def load_options_for_the_own_steps():
    save({"w": full(1)})
    return starting({"w": full(0), "new": full(0)}, save_path="run", auto_resume=True, load_strict=False, steps_done=1)


@advises("choose another step or root", {"step": 2})
def replacing_the_newest_optimizer_state():
    steps.write_steps("run", 1)

    def attempt(step=1):
        with Checkpointer("run") as ckpt:
            steps.resume(ckpt)
            ckpt.save(step, steps.state(2)[0]).wait()

    return attempt


@advises("Stop that job, or choose another folder", FIRST, {"root": "new"})
def a_root_that_is_in_use():
    steps.save(other := Checkpointer("run"), 1).wait()

    def attempt(root="run"):
        steps.write_steps(root, 2)
        other.close()

    return after(other.close, attempt)


@advises("give one on this host's own tmpfs or disk", {"local": "local"})
def a_local_folder_in_the_root():
    return lambda local="run/local": steps.write_steps("run", 1, local=local)


@advises("that this job did not resume from. Call resume() first, choose another root", FIRST, {"root": "new"})
def another_run_in_the_local_folder():
    def attempt(first=False, root="run", step=2):
        with Checkpointer(root, local="local") as ckpt:
            if first:
                steps.resume(ckpt)
            steps.save(ckpt, step, local_only=True).wait()
        with Checkpointer(root, local="local") as ckpt:
            assert steps.resume(ckpt).step == step

    attempt(step=1)
    return attempt


@advises("Make room, for example with `mfckpt prune`", FIRST)
def a_disk_with_no_room():
    class SmallDisk(WatchedDisk):
        def free_bytes(self, key):
            return (3 - len(steps.steps_in(Path("run")))) << 30

    def attempt():
        with Checkpointer(Path("run").absolute(), store=SmallDisk()) as ckpt:
            steps.resume(ckpt)
            ckpt.prepare(*steps.state(4))
            steps.save(ckpt, 4)

    steps.write_steps("run", 1, 2, 3)
    return after(lambda: mfckpt("prune", "run", "--keep-last", 1, "--yes"), attempt)


@advises("see names()", {"is_listed": True})
def a_name_that_is_not_stored():
    save({"w": full(1)})
    source = open_checkpoint("run")
    return lambda is_listed=False: np.testing.assert_equal(
        source.read(source.names()[0] if is_listed else "v"), full(1)
    )


# Saves


@advises("call renumber_layers(stage, first_layer) on each", {"first_layer": 1})
def stages_that_both_count_from_zero():
    def attempt(first_layer=0):
        save([Stage(1), renumber_layers(Stage(1, seed=1), first_layer)])
        assert "layers.1.weight" in open_checkpoint("run").tensors

    return attempt


@advises("pass the `container` that 'blocks.0.weight' has", {"container": "blocks"})
def layers_in_a_list_of_another_name():
    stage = ms.nn.Cell()
    stage.blocks = ms.nn.CellList([ms.nn.Dense(2, 2, has_bias=False)])
    return lambda **options: np.testing.assert_equal(
        renumber_layers(stage, 3, **options).trainable_params()[0].name, "blocks.3.weight"
    )


def saving_five_rows(rows_by_rank, **options):
    def on_rank(group):
        weight = parameter(full(1, rows_by_rank[group.rank]), "w")
        if options.get("is_marked", True):
            mark_sharded(weight, (5,), (len(rows_by_rank),), (0,), uneven=options.get("uneven", "balanced"))
        with Checkpointer("run", group=group) as ckpt:
            ckpt.save(1, {"w": weight})

    run_ranks(len(rows_by_rank), on_rank)
    np.testing.assert_equal(open_checkpoint("run").read("w"), full(1, 5))


@advises("Declare shards with mark_sharded", {"is_marked": True})
def shards_that_are_not_declared():
    return lambda is_marked=False: saving_five_rows([3, 2], is_marked=is_marked)


@advises("(see `uneven` of mark_sharded)", {"uneven": "chunk"})
def shards_that_are_cut_as_torch_cuts_them():
    return lambda **options: saving_five_rows([2, 2, 1, 0], **options)


@advises("pass other values in `extra`", {"in_extra": True})
def a_number_among_the_weights():
    def attempt(in_extra=False):
        save({"w": full(1)} | ({} if in_extra else {"count": 3}), extra={"count": 3})
        assert open_checkpoint("run").extra == {"count": 3}

    return attempt


@advises("pass large tensors among the stages instead", {"in_extra": False})
def a_large_tensor_in_extra():
    def attempt(in_extra=True):
        large = {"table": full(1, 30_000)}
        with patch("mindformers_ckpt.formats.values.MAX_VALUE_BYTES", 100_000):
            save({"w": full(1)}, extra=large) if in_extra else save([{"w": full(1)}, large])
        assert open_checkpoint("run").read("table").all()

    return attempt


class Counter:
    count = 0

    def step(self):
        self.count += 1


class StatefulCounter(Counter):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@advises("or an object with state_dict() and load_state_dict()", {"kind": StatefulCounter})
def an_object_in_extra():
    def attempt(kind=Counter):
        (counter := kind()).step()
        save({"w": full(1)}, extra={"counter": counter})
        assert resume({"w": full(0)}, extra={"counter": kind()}).extra["counter"].count == 1

    return attempt


@advises("give it state_dict() and load_state_dict()", {"kind": StatefulCounter})
def a_scheduler_with_no_state():
    def attempt(kind=Counter):
        for count, last_step in ((5, 1), (0, 2)):
            job = Job([CheckpointCallback("run", auto_resume=True)], last_step)
            job.handler.lr_scheduler = scheduler = kind()
            scheduler.count = count
            job.run()
        assert scheduler.count == 5

    return attempt


@advises("pass `model=` to the CallbackHandler", {"model": [{"w": full(1)}]})
def a_handler_with_no_model():
    def attempt(**options):
        handler, state = CallbackHandler([CheckpointCallback("run")], **options), TrainerState(max_steps=1)
        handler.on_train_begin(None, state)
        handler.on_train_end(None, state)

    return attempt


@advises("call on_train_begin first", FIRST)
def a_step_outside_training():
    handler, state = CallbackHandler([CheckpointCallback("run")], model=[{"w": full(1)}]), TrainerState(max_steps=2)

    def attempt():
        state.advance()
        handler.on_step_end(None, state)
        handler.on_train_end(None, state)
        assert open_checkpoint("run").step == state.global_step

    return after(lambda: handler.on_train_begin(None, state), attempt)


# Configuration


class Own(TrainerCallback):
    pass


@advises("Pass classes of your own in `custom`", {"custom": [Own]})
def an_unknown_callback():
    config = {"callbacks": [{"type": "Own"}]}
    return lambda **options: np.testing.assert_equal(type(build_callbacks(config, **options)[-1]), Own)


def reading_yaml(text):
    def attempt(text=text):
        Path("job.yaml").write_text(text)
        assert load_config("job.yaml").checkpoint.load_path == "old"

    return attempt


PLAIN_YAML = {"text": "checkpoint:\n  load_path: old\n  save_path: new\ncallbacks: [{type: LossCallback}]"}


@advises("Put the settings under `checkpoint:`, with `load_path` for `load_checkpoint`", PLAIN_YAML)
def a_graph_mode_file():
    return reading_yaml("load_checkpoint: old")


@advises("use plain spaces", PLAIN_YAML)
def a_tab_in_yaml():
    return reading_yaml(PLAIN_YAML["text"].replace("  ", "\t"))


@advises("belongs under `checkpoint:`; indent it", PLAIN_YAML)
def a_key_that_has_lost_its_indent():
    return reading_yaml(PLAIN_YAML["text"].replace("  save_path", "save_path"))


@advises("put it in quotes", {"text": PLAIN_YAML["text"].replace("new", "'no'")})
def text_that_yaml_reads_as_false():
    return reading_yaml(PLAIN_YAML["text"].replace("new", "no"))


@advises("keep one entry", PLAIN_YAML)
def a_callback_that_is_listed_twice():
    return reading_yaml(PLAIN_YAML["text"].replace("}]", "}, {type: LossCallback}]"))


# Rewriting


def rewritten(*names):
    return lambda: open_checkpoint("out").names() == list(names)


@advises("give the folder to write, or ask for a dry run", {"more": ["out"]}, {"more": ["--dry-run"]})
def a_reshard_with_no_output():
    save({"w": full(1)})
    return command("reshard", "run", then=lambda: True)


@advises("choose another, or remove it first", FIRST)
def an_output_that_exists():
    save({"w": full(1)})
    save({"old": full(1)}, root="out")
    return after(lambda: shutil.rmtree("out"), command("reshard", "run", "out", then=rewritten("w")))


@advises("within its source", {"out": "out"})
def an_output_within_its_source():
    save({"w": full(1)})
    return lambda out=f"{STEP_1}/out": command("reshard", "run", out, then=rewritten("w"))()


@advises("leave them out with --exclude", {"more": ["--exclude", "own"]})
def resharding_copies_that_differ():
    save_copies_that_differ()
    return command("reshard", "run", "out", then=rewritten("w"))


@advises("'extra.seed' differ between ranks", {"more": ["--exclude", "extra.seed"]})
def resharding_extra_that_differs():
    save_copies_that_differ(in_extra=True)
    return command("reshard", "run", "out", then=rewritten("w"))


@advises("to rename them, include its base", {"more": ["--with-base"]})
def renaming_an_adapter():
    save_on_a_base_that_then_moves()
    shutil.copytree("hf", "base")
    renamed = "token.word_embeddings.weight"
    return command(
        "reshard", "run", "out", "--rename", "embedding=token", then=lambda: renamed in open_checkpoint("out").tensors
    )


@advises("rename or exclude 'own'", {"rename": {"own": "other"}}, {"exclude": "__metadata__"})
def a_name_that_no_file_can_hold():
    save({"w": full(1), "own": full(1)})
    return lambda **options: offline.reshard("run", "out", **{"rename": {"own": "__metadata__"}} | options)


def save_as_mindformers_saves_an_adapter():
    save({"w": full(1)}, root="base")
    Path(STEP_1).mkdir(parents=True)
    save_file({"w.lora_a": full(1)}, f"{STEP_1}/checkpoint-model-0000000-0000001.safetensors")
    Path(STEP_1, "mindformers_adapter_config.json").write_text(json.dumps({"base_load_path": "base"}))


@advises("set base_load_path to the weights under it", {"base_load_path": "base"})
def an_adapter_of_mindformers_under_a_callback():
    save_as_mindformers_saves_an_adapter()
    model = {"w": full(0), "w.lora_a": parameter(full(0), "w.lora_a")}
    return starting(model, load_path=STEP_1, no_load_optim=True)


@advises("Add the base with --with-base", {"more": ["--with-base"]})
def resharding_an_adapter_of_mindformers():
    save_as_mindformers_saves_an_adapter()
    return command("reshard", STEP_1, "out", then=rewritten("w", "w.lora_a"))


@advises("not a Hugging Face folder; use reshard", {"name": "reshard"})
def importing_a_checkpoint():
    save({"w": full(1)})
    return lambda name="import-hf": command(name, "run", "out", then=rewritten("w"))()


@advises("a rule can say how to split them", {"more": ["--layout", "layout.yaml"]})
def a_dim_that_does_not_divide():
    save({QKV: np.ones((3, 4), "f4")})
    Path("layout.yaml").write_text("rules: [{match: '*linear_qkv*', split: {tp: 1}}]")
    return command("reshard", "run", "out", "--tp", 2, then=lambda: open_checkpoint("out").fragments(QKV) == (1, 2))


# Hugging Face folders


OWN_RULES = Conversion(rules=(Rule(EMBEDDING, "model.embed_tokens.weight"),), keep="*")


@advises("as their `family`, or that list your own", {"rules": Conversion(family="llama")}, {"rules": OWN_RULES})
def an_unknown_model_type():
    return importing(folder(config=LLAMA | {"model_type": "alpaca"}))


@advises("pass --rules that name one as their `family`", {"rules": {"family": "llama"}})
def an_unknown_model_type_in_a_command():
    save(imported(folder(config=LLAMA | {"model_type": "alpaca"}), Conversion(family="llama")))
    return command("export-hf", "run", "out", "--config-from", "hf", then=lambda: stored("out") == stored("hf"))


@advises("with its `keep` and `skip`", {"rules": Conversion(keep="*.gadget")}, {"rules": Conversion(skip="*.gadget")})
def a_tensor_that_no_rule_covers():
    return importing(folder(llama_weights() | {"model.layers.0.gadget": full(1)}))


@advises("with hf_aliases={'tuned.': ''}", {"rules": Conversion(hf_aliases={"tuned.": ""})})
def a_prefix_in_the_folder():
    return importing(folder({f"tuned.{name}": value for name, value in llama_weights().items()}))


@advises("with prefixes={'': 'net.'}", {"rules": Conversion(prefixes={"": "net."})})
def a_prefix_in_the_checkpoint():
    save({f"net.{name}": value for name, value in imported(folder()).items()})
    return exporting(llama_weights())


BLOCKS = {"decoder.layers.": "blocks."}


@advises(
    "with prefixes={'': 'net.', 'decoder.layers.': 'net.blocks.'}",
    {"rules": Conversion(prefixes={"": "net.", "decoder.layers.": "net.blocks."})},
)
def a_second_prefix_in_the_checkpoint():
    save({f"net.{name}": value for name, value in imported(folder(), Conversion(prefixes=BLOCKS)).items()})
    return exporting(llama_weights(), rules=Conversion(prefixes=BLOCKS))


@advises("To keep both, pass Conversion(", {"rules": UNTIED}, {"rules": Conversion(skip="lm_head.weight")})
def a_tied_head_that_differs_in_the_folder():
    return importing(folder(config=TIED))


@advises("to false there, or in the `config` of `rules`", {"rules": UNTIED}, {"config_from": "untied"})
def a_tied_head_that_has_been_trained():
    save(imported(folder(name="untied")))
    folder({name: value for name, value in llama_weights().items() if name != "lm_head.weight"}, TIED)
    return exporting(llama_weights())


@advises("in the `config` of --rules", {"rules": {"config": {"tie_word_embeddings": False}}})
def a_tied_head_that_has_been_trained_in_a_command():
    a_tied_head_that_has_been_trained()
    return command("export-hf", "run", "out", "--config-from", "hf", then=lambda: stored("out") == stored("untied"))


@advises("declare it with mark_padded or `pad_vocab_to`", {"rules": Conversion(pad_vocab_to=8)}, FIRST)
def a_padded_vocabulary():
    weights = imported(folder())
    padded = {name: parameter(np.pad(weights[name], ((0, 3), (0, 0))), name) for name in (EMBEDDING, HEAD)}
    save(weights | padded)

    def mark_and_save():
        save(weights | {name: mark_padded(weight, 101) for name, weight in padded.items()})

    return after(mark_and_save, exporting(llama_weights()))


@advises("If they are shards, save them with mark_sharded", FIRST)
def exporting_copies_that_differ():
    folder({"w": full(1), "own": full(0, 8)}, {})
    save_copies_that_differ()
    expected = {"own": np.repeat(np.float32([0, 1]), 4)}
    return after(lambda: save_copies_that_differ(is_marked=True), exporting(expected))


@advises("give the folder of the model that was trained", {"config_from": "hf"})
def a_config_from_with_no_config():
    save(imported(folder()))
    return exporting(llama_weights(), config_from="run")


@advises("give one of the folders in its `snapshots`", {"path": "cache/snapshots/abc"})
def a_cache_of_the_hub():
    folder(name="cache/snapshots/abc")
    for name in ("blobs", "refs"):
        Path("cache", name).mkdir()
    return lambda path="cache": importing(path)()


@advises("index.json; download it", FIRST)
def an_index_that_is_absent():
    index = (folder(shards=2) / "model.safetensors.index.json").rename("index")
    return after(lambda: index.rename("hf/model.safetensors.index.json"), importing())


@advises("would change both. Set tie_word_embeddings to false in the `config` of `rules`", {"rules": UNTIED})
def an_adapter_of_a_tied_embedding():
    weights = imported(folder({name: w for name, w in llama_weights().items() if name != "lm_head.weight"}, TIED))
    layer, original = EMBEDDING.removesuffix(".weight"), weights.pop(HEAD)
    weights |= {f"{layer}.lora_a": np.ones((1, 16), "f4"), f"{layer}.lora_b": np.ones((101, 1), "f4")}
    save(weights, extra={"lora_config": {"lora_alpha": 1}})
    return exporting({"model.embed_tokens.weight": original + 1, "lm_head.weight": original}, merge_lora=True)


@advises("finish the download", FIRST)
def a_shard_that_is_absent():
    shard = folder(shards=2) / "model-00002-of-00002.safetensors"
    shard.rename("shard")
    return after(lambda: Path("shard").rename(shard), importing())


def save_adapter(**options):
    """Its product is all ones. Returns what a merge with a scale of 2 must give."""
    name, hf_name = "decoder.layers.0.mlp.linear_fc2", "model.layers.0.mlp.down_proj.weight"
    factors = {f"{name}.lora_a": np.ones((1, 24), "f4"), f"{name}.lora_b": np.ones((16, 1), "f4")}
    weights = imported(folder())
    save(factors | weights, extra={"lora_config": options})
    return {hf_name: llama_weights()[hf_name] + 2}


def exporting_by_command(expected, *arguments):
    def is_merged():
        return all(np.array_equal(folders.arrays("out")[name], value) for name, value in expected.items())

    return command("export-hf", "run", "out", "--config-from", "hf", *arguments, then=is_merged)


@advises("pass merge_lora", {"merge_lora": True})
def an_adapter_that_is_not_merged():
    return exporting(save_adapter(lora_alpha=2))


@advises("pass --merge-lora", {"more": ["--merge-lora"]})
def an_adapter_that_a_command_does_not_merge():
    return exporting_by_command(save_adapter(lora_alpha=2))


@advises("pass --lora-alpha", {"more": ["--lora-alpha", 2]})
def an_adapter_with_no_scale():
    return exporting_by_command(save_adapter(), "--merge-lora")


@advises("If it has none, pass lora_alpha", {"lora_alpha": 2})
def an_unknown_option_of_an_adapter():
    return exporting(save_adapter(lora_alpha=2, novelty=True), merge_lora=True)


@pytest.mark.parametrize(("scene", "advice", "remedy"), CASES)
def test_following_the_advice_works(scene, advice, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attempt = scene()
    with pytest.raises(CheckpointError) as caught:
        attempt()
    assert advice in str(caught.value)
    attempt(**remedy)
