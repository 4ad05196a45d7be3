"""Against the real Trainers. 1.9.0's runs as it is; 2.x get a CPU backward pass in place of hyper-parallel's."""

import pytest

from tests.compat.wheels import run_inside

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    versions = ("1.9.0", "2.0.0", "2.1.0")
    return {version: run_inside(version, "trainers", tmp_path_factory.mktemp("trainers")) for version in versions}


@pytest.fixture(params=["1.9.0", "2.0.0", "2.1.0"])
def inside(request, releases):
    return releases[request.param]


def steps_of(losses, first, last):
    return {str(step): losses[str(step)] for step in range(first, last + 1)}


def check_carries_on(inside, run, first, last):
    assert run["losses"] == steps_of(inside("unbroken")["losses"], first, last)
    assert run["step"] == run["counter"] == first - 1
    assert run["consumed_samples"] == (4 * (first - 1) if inside.version == "2.1.0" else None)


def test_the_toy_job_can_tell_steps_apart(inside):
    assert len(set(inside("unbroken")["losses"].values())) == 9


def test_our_callbacks_run_in_its_handler(inside):
    result = inside("real_handler")
    assert result["steps"] == [2, 3]
    assert result["names"] == ["first.weight", "second.weight"]
    assert result["upkeep"] == [[3, 3], [3, 3]]
    assert result["lines"] == 6


def test_its_monitor_gets_the_numbers(releases):
    data = releases["2.1.0"]("real_handler")["monitor"]
    assert (data["loss"], data["batch-size"], data["max_attention_logit/max"]) == (2.0, 4, 1.0)
    ours, theirs = releases["2.1.0"]("throughput_of_a_real_config")
    assert ours == theirs > 0


def test_it_saves_with_our_callback_and_resumes_through_either_loader(inside):
    runs = inside("our_callback_in_the_stock_trainer")
    check_carries_on(inside, runs["first"], 1, 4)
    check_carries_on(inside, runs["stock_loader"], 5, 6)
    if inside.version == "2.1.0":
        assert "install()" in runs["our_loader"]
    else:
        check_carries_on(inside, runs["our_loader"], 5, 9)


def test_one_line_moves_a_job(inside):
    runs = inside("hooked_up")
    for name, first, last in [("first", 1, 5), ("second", 6, 7), ("third", 8, 9), ("finished", 10, 9)]:
        check_carries_on(inside, runs[name], first, last)
    assert (runs["kept"], runs["kept_at_last"]) == ([4, 5], [8, 9])
    assert runs["files"] == ["toy-model-0000000-0000001.safetensors", "toy-opt-0000000-0000001.safetensors"]


def test_no_callback_runs_twice(inside):
    ours = ["mindformers_ckpt.LossCallback", "mindformers_ckpt.CheckpointCallback", "tests.Listing", "tests.Recorder"]
    is_oldest = inside.version == "1.9.0"
    monitor = [] if is_oldest else ["mindformers.MonitorCallback"]
    assert inside("hooked_up")["callbacks"] == monitor + ours + ["mindformers_ckpt.MaxLogitsMonitor"] * (not is_oldest)
    assert inside("hooked_up")["upkeep"] == ([] if is_oldest else [[5, 5], [5, 5]])
    assert inside("own_callbacks") == {"callbacks": monitor + ours, "steps": [1, 2, 3], "resumed_at": 2}


def test_one_yaml_entry_moves_a_job(inside):
    run = inside("yaml_entry")
    check_carries_on(inside, run, 1, 5)
    assert (run["format"], run["steps"], run["log"]) == ("mindformers_ckpt", [2, 4, 5], [1, 2, 3, 4, 5])


def test_shuffled_data_carries_on_across_epochs(inside):
    runs = inside("shuffled_data")
    assert [len(part) for part in runs["parts"]] == [4, 4, 6]
    assert {step: loss for part in runs["parts"] for step, loss in part.items()} == runs["unbroken"]


def test_a_job_resumes_from_stock_files(inside):
    check_carries_on(inside, inside("from_a_stock_checkpoint"), 5, 9)


def test_a_stock_adapter_is_loaded_on_top_of_its_base(releases):
    assert releases["2.1.0"]("from_a_stock_adapter") == releases["2.1.0"]("stock_saves_an_adapter")


def test_step_counter_and_data_follow_the_samples_after_a_batch_change(inside):
    run = inside("batch_size_change")
    assert (run["step"], run["counter"], run["saved"]) == (2, 2, [3, 24])
    if inside.version != "1.9.0":
        assert run["samples"] == list(range(16, 24))


@pytest.mark.parametrize("version", ["2.0.0", "2.1.0"])
def test_its_adamw_gets_master_weights_back_or_refreshed(releases, version):
    runs = releases[version]("master_weights")
    assert runs["parts"][0] | runs["parts"][1] == runs["unbroken"] and len(runs["parts"][1]) == 3
    assert runs["refreshed"]


def test_a_hugging_face_folder_with_the_jobs_own_conversion_section(inside):
    assert inside("from_hugging_face") == [1, 2]


def test_a_ramp_up_carries_on(releases):
    runs = releases["2.1.0"]("ramp_up")
    first, second = runs["parts"]
    assert second["step"] == 4
    assert first["losses"] | second["losses"] == runs["unbroken"]["losses"]
    assert first["samples"] + second["samples"] == runs["unbroken"]["samples"]


def test_other_ways_to_start(inside):
    runs = inside("other_starts")
    assert (runs["full"]["step"], runs["rate"]) == (3, 0.25)
    assert (runs["weights_only"]["step"], runs["weights_only"]["counter"], runs["weights_loaded"]) == (0, 0, True)
    assert runs["missing"].startswith("CheckpointNotFoundError") and "typo" in runs["missing"]
    assert runs["occupied"].startswith("RootInUseError") and "auto_resume" in runs["occupied"]


def test_skipped_data_is_passed_over_once_and_does_not_count_as_steps(inside):
    result = inside("skipped_data")
    assert [run["position"] for run in result["runs"]] == [[2, 0], [3, 8], [4, 8], [3, 8]]
    assert [run["step"] for run in result["runs"]] == [0, 2, 3, 2]
    assert "can only skip whole batches" in result["odd"]
    if inside.version != "1.9.0":
        starts_and_ends = [(0, 8), (16, 20), (20, 24), (0, 8)]  # the data has 24 samples
        assert [run["samples"] for run in result["runs"]] == [list(range(*pair)) for pair in starts_and_ends]
        assert result["fresh"]["samples"] == [8, 9, 10, 11]


def test_sigterm_stops_it_cleanly(inside):
    stopped, resumed = inside("sigterm")
    check_carries_on(inside, stopped, 1, 3)
    check_carries_on(inside, resumed, 4, 9)
    assert (stopped["was_stopped"], resumed["was_stopped"]) == (True, False)


def test_a_callback_of_ones_own_keeps_the_section_and_the_installed_options(inside):
    steps, qkv, conflict = inside("own_callback_with_other_options")
    assert (steps, qkv) == ([2, 4, 5], "blocks")
    assert "keep_every is 3 in your CheckpointCallback, but 2" in conflict


def test_following_the_advice_of_the_drop_in_works(inside):
    refusals, saved, resumed_after_install = inside("advice_followed")
    assert "give it in one place" in refusals["one place"] and "make the second one" in refusals["second"]
    assert saved == {"one place": [2, 3], "second": [3], "other": [2, 3]}
    if inside.version == "2.1.0":  # which alone refused this resume before `install`
        check_carries_on(inside, resumed_after_install, 5, 9)


def test_unexpected_trainers_are_refused(inside):
    found = inside("refusals")
    assert "'overlap'" in found["option"]
    assert "release 2.2.0" in found["release"]
    assert "has no _load_checkpoint(" in found["signature"]
    assert "does not call _load_checkpoint" in found["unused"]
    assert "Custom has its own _load_checkpoint" in inside("subclass_with_its_own_loader")
