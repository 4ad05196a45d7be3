"""MindFormers' real Qwen3 and DeepSeek-V3 in its real Trainers, with and without `install()`."""

import pytest

from tests.compat.wheels import run_inside

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["1.9.0", "2.0.0", "2.1.0"])
def inside(request, tmp_path_factory):
    return run_inside(request.param, "real_jobs", tmp_path_factory.mktemp("real_jobs"))


def differences(first, second):
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))


def test_every_model_and_optimizer_resumes_bit_for_bit(inside):
    runs = inside("resumes")
    assert list(runs) == ["qwen3", "deepseek", *([] if inside.version == "1.9.0" else ["muon", "lora"])]
    for name, run in runs.items():
        assert differences(run["resumed"], run["unbroken"]) == [], name
        assert len(differences(run["stopped"], run["unbroken"])) > 10, name


def test_the_runs_move_the_state_that_is_easily_forgotten(inside):
    moved = {name: differences(run["stopped"], run["unbroken"]) for name, run in inside("resumes").items()}
    assert "global_step" in moved["qwen3"]
    if inside.version != "1.9.0":
        for run, part in [("deepseek", "expert_bias"), ("deepseek", "main_param."), ("muon", "muon_m.")]:
            assert any(part in name for name in moved[run]), part


def test_a_job_that_works_in_stock_ends_with_the_same_state(inside):
    stock, ours = inside("in_stock"), inside("installed")
    if inside.version == "2.1.0":
        # Stock leaves the masters random under a base, so its first step throws the loaded weights away.
        assert "error" not in stock["a base"] and differences(stock["a base"], stock["weights alone"])
        # Its balanced load needs the real hyper-parallel. Both jobs should end as the plain one does.
        stock = stock | dict.fromkeys(["a base", "a balanced load"], stock["weights alone"])
    assert {name: state["error"] for name, state in (*stock.items(), *ours.items()) if "error" in state} == {}
    assert {name: found for name in stock if (found := differences(stock[name], ours[name]))} == {}


def test_a_bf16_hugging_face_folder_fills_the_fp32_norms_of_a_bf16_model(inside):
    dtype, loaded, stored = inside("from_hugging_face")
    assert loaded == stored
    assert dtype == ("BFloat16" if inside.version == "1.9.0" else "Float32")  # 1.9 has its norms in bf16 too


def test_a_run_that_changes_to_fp32_carries_on_from_its_masters(inside):
    if inside.version == "1.9.0":
        pytest.skip("its AdamW has no masters")
    weight, master = inside("widened_in_mid_run")
    assert weight == master
