"""Against the checkpoint code of the real wheels."""

import pytest

from tests.compat.wheels import run_inside

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["2.1.0", "2.0.0"])
def inside(request, tmp_path_factory):
    return run_inside(request.param, "formats", tmp_path_factory.mktemp("formats"))


@pytest.mark.parametrize(
    "case",
    [
        "single_rank",
        "pp_tp",
        "deduplicated",
        "all_replicas",
        "fsdp_tp_on_one_dim",
        "weights_only",
        "single_rank_in_parts",
        "deduplicated_in_parts",
    ],
)
def test_stock_loads_our_checkpoints_on_three_layouts(inside, case):
    assert inside("stock_reads")[case] == {"checked": 112 if case == "weights_only" else 224, "wrong": []}


def test_stock_reads_bfloat16_quoted_names_and_unsorted_ranks(inside):
    assert inside("other_dtypes_and_rank_orders") == [True, True]


@pytest.mark.parametrize(("case", "reason"), [("uneven", "uneven"), ("copies", "differ"), ("fused", "fused per rank")])
def test_stock_fails_on_what_it_would_misread(inside, case, reason):
    from_root, from_step = inside("stock_refuses")[case]
    assert from_root["error"] and from_step["error"]
    assert reason in from_root["error"] and "mindformers_ckpt" in from_root["error"]
    assert not from_root["touched"] and not from_step["touched"]


def test_common_json_goes_both_ways(inside):
    result = inside("common_json")
    expected = {"epoch_num": 2, "step_num": 9, "global_step": 7, "loss_scale": 8.0, "global_batch_size": 4}
    assert [{key: read[key] for key in expected} for read in result["stock_read"]] == [expected] * 2
    assert (result["we_read"]["global_step"], result["we_read"]["consumed_samples"]) == (3, 6)
    assert result["odd_samples"] == 30 if inside.version == "2.1.0" else "consumed_samples" in result["odd_samples"]


def test_every_call_shape_is_accepted(inside):
    on_purpose = {"remove_redundancy", "base_load_path"}  # true here; None in place of ""
    for name, (theirs, ours) in inside("signatures").items():
        if (name, inside.version) == ("CommonInfo", "2.0.0"):
            continue  # 2.1.0 put a field in the middle, and ours is that one
        assert [parameter for parameter, _ in ours[: len(theirs)]] == [parameter for parameter, _ in theirs], name
        for (parameter, their_default), (_, our_default) in zip(theirs, ours, strict=False):
            assert our_default == their_default or "_empty" in their_default or parameter in on_purpose, name


@pytest.mark.parametrize("view", ["layouts", "current", "shards", "filtered"])
def test_layout_views_agree(inside, view):
    for result in inside("layouts"):
        assert result["ours"][view] == result["theirs"][view] != {}


def test_the_assignment_covers_the_same_shards_and_is_no_less_even(inside):
    def shards(side):
        pairs = [(key, entry) for own in side["balanced"].values() for key, entry in own.items()]
        assert len(pairs) == len(dict(pairs))
        return dict(pairs)

    for result in inside("layouts"):
        assert shards(result["ours"]) == shards(result["theirs"])
        assert max(result["ours"]["loads"]) <= max(result["theirs"]["loads"])
        for rank, own in result["ours"]["balanced"].items():
            assert all(int(rank) in holders for _, holders in own.values())
