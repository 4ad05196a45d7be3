"""The main job: MindFormers 2.1's Trainer on two real ranks under `install()`, with DeepSeek-V3 and MTP.

With HYPER_PARALLEL_SRC set to a checkout of hyper-parallel, the weights are its DTensors and not the tests' own.
"""

import numpy as np
import pytest

from tests.compat.on_ranks.expected import BATCH, HEADS, LAYERS, MTP_LOSS, balancing_loss, logit
from tests.compat.on_ranks.launching import HYPER_PARALLEL, run_main_job
from tests.support.paths import REPO

pytestmark = pytest.mark.slow

STEP_ON = {"uneven": 3, "tp": 4, "ep": 5, "fsdp": 6, "ddp": 7, "pp": 8, "interleaved": 9}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_main_job(tmp_path_factory.mktemp("on_ranks"), REPO)


def test_a_killed_job_resumes_through_every_layout_bit_for_bit(results):
    unbroken, resumed = results("unbroken"), results("resumed")
    assert resumed.keys() == unbroken.keys()
    assert [name for name in unbroken if resumed[name].tobytes() != unbroken[name].tobytes()] == []
    assert all(np.isfinite(whole).all() for whole in unbroken.values())
    for part in ("mtp.", "expert_bias", "main_param.", "adam_v.", "global_step"):
        assert any(part in name and whole.any() for name, whole in unbroken.items()), part
    assert results("is_real") or not HYPER_PARALLEL


def test_each_layout_resumed_the_step_before_it(results):
    for step in list(STEP_ON.values())[1:]:
        assert any("Resumed" in line and f"iteration_{step - 1:08d}" in line for line in results.log(0).splitlines())


@pytest.mark.parametrize("layout", STEP_ON)
def test_the_loss_line_covers_every_stage(results, layout):
    line, step = results.last_line(f"{layout}.loss", rank=1), STEP_ON[layout]
    assert (line["step"], line["consumed_samples"]) == (step, step * BATCH)
    assert line["loss"] == np.arange((step - 1) * BATCH, step * BATCH).mean()
    assert line["load-balancing-loss"] == pytest.approx(np.mean([balancing_loss(n) for n in range(1, LAYERS + 1)]))
    assert line["mtp-1-loss"] == MTP_LOSS


@pytest.mark.parametrize("layout", STEP_ON)
def test_rank_0_logs_the_whole_job_s_largest_logit(results, layout):
    lines = [results.last_line(f"{layout}.logits", rank) for rank in (0, 1)]
    everything = logit(STEP_ON[layout], np.arange(LAYERS + 1)[:, None], np.arange(HEADS))
    assert lines[0]["max_attention_logit/max"] == everything.max()
    assert lines[0]["max_attention_logit/mean"] == everything.mean()
    heads = {value for line in lines for one in line.values() if isinstance(one, list) for value in one}
    assert heads == set(everything.ravel())


def test_our_lines_reach_mindformers_log_files(results):
    for rank in (0, 1):
        ours = [line for line in results.log(rank).splitlines() if "callbacks/loss.py" in line]
        assert any("step:[    9/    9]" in line for line in ours)
    assert "iteration_00000009" in results.log(0)


def test_the_logged_rate_is_the_one_that_was_used_after_skipped_updates(results):
    assert results.last_line("skipping.loss", rank=1)["learning-rate"] == results("last_rate") == pytest.approx(0.0125)


@pytest.mark.parametrize("writer", ["stock", "ours"])
def test_embeddings_that_have_drifted_apart_are_kept_or_chosen_but_never_merged(results, writer):
    saved = [results(f"{writer}.saved", rank) for rank in (0, 1)]
    assert not np.array_equal(*saved)
    for rank in (0, 1):
        np.testing.assert_array_equal(results(f"{writer}.interleaved.refuse", rank), saved[rank])
        assert 'differing_copies="first"' in results(f"{writer}.fsdp.refuse", rank)
        np.testing.assert_array_equal(results(f"{writer}.fsdp.first", rank), np.split(saved[0], 2)[rank])
