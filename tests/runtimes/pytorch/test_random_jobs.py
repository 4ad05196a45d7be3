"""Whatever `state_dict` and `load_state_dict` would restore, a resume restores, and on any layout."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributed

from tests.runtimes.pytorch.processes import on_ranks
from tests.runtimes.pytorch.random_jobs import check_resume, recipe_from, save

pytest.importorskip("torchao")
pytest.importorskip("accelerate")

SEEDS = range(24)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.integers(0, 1 << 32), st.booleans())
def test_a_job_resumes_in_one_process(tmp_path_factory, seed, has_trained):
    root, recipe = tmp_path_factory.mktemp("root"), recipe_from(random.Random(seed))
    save(root, recipe)
    check_resume(root, recipe, has_trained=has_trained)


def layouts_of(seed):
    """The one that saves, and the one that resumes on another number of ranks."""
    return ["sharded", "pipeline", "whole"][seed % 3], ["sharded", "pipeline"][seed // 3 % 2]


def save_and_resume(_, folder):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for seed in SEEDS:
        recipe, layout = recipe_from(random.Random(seed)), layouts_of(seed)[0]
        save(folder / str(seed), recipe, layout, mesh)
        check_resume(folder / str(seed), recipe, layout, mesh, has_trained=seed % 2)


def resume_elsewhere(_, folder):
    mesh = distributed.init_device_mesh("cpu", (3,))
    for seed in SEEDS:
        check_resume(folder / str(seed), recipe_from(random.Random(seed)), layouts_of(seed)[1], mesh)


@pytest.mark.slow
def test_jobs_resume_on_their_own_layout_and_on_others(tmp_path):
    on_ranks(2, "gloo", save_and_resume, tmp_path)
    on_ranks(3, "gloo", resume_elsewhere, tmp_path)
    for seed in SEEDS:
        check_resume(tmp_path / str(seed), recipe_from(random.Random(seed)))
