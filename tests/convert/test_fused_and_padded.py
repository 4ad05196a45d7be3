"""Weights that are fused per rank or padded, across TP sizes and out to Hugging Face."""

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import (
    Checkpointer,
    Conversion,
    InvalidArgumentError,
    LayoutError,
    MismatchError,
    export_hf,
    load_checkpoint,
    load_hf_checkpoint,
    mark_fused,
    mark_padded,
    open_checkpoint,
)
from mindformers_ckpt.offline.resharding import reshard
from tests.convert.folders import EMBEDDING, FC1, GATE, HEAD, QKV, UP, K, Q, V, imported, llama_weights, save, stored
from tests.support.oracle import unique
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.tensors import parameter, sharded

pytestmark = pytest.mark.usefixtures("transfer_path")

HF = llama_weights()
MOMENTS = {"adam_m": 0.25, "adam_v": 0.5}  # added to the weight, so that these are unique too


def fuse_per_rank(parts, heads, tp):
    """The ranks' tensors end to end. Each rank takes the heads that its queries attend to."""
    rows = []
    for rank in range(tp):
        for part, count in zip(parts, heads, strict=True):
            first = rank * count // tp
            rows += np.split(part, count)[first : first + max(1, count // tp)]
    return np.concatenate(rows)


def model(hf, rank, tp, fsdp=1, *, shift=0.0, blank=False):
    def cut(name, whole):
        values = np.full_like(whole, -1) if blank else np.where(whole, whole + shift, 0).astype(whole.dtype)
        return sharded(name, values, (fsdp, tp), ((0, 1), -1), range(tp * fsdp), rank)

    def padded(name, hf_name):
        return mark_padded(cut(name, np.pad(HF[hf_name], ((0, -101 % tp), (0, 0)))), 101)

    state = {name: parameter(np.full_like(w, -1) if blank else w + shift, name) for name, w in imported(hf).items()}
    return state | {
        QKV: mark_fused(cut(QKV, fuse_per_rank([HF[Q], HF[K], HF[V]], (8, 2, 2), tp)), (16, 4, 4), tp, heads=(8, 2, 2)),
        FC1: mark_fused(cut(FC1, fuse_per_rank([HF[GATE], HF[UP]], (tp, tp), tp)), (24, 24), tp),
        EMBEDDING: padded(EMBEDDING, "model.embed_tokens.weight"),
        HEAD: padded(HEAD, "lm_head.weight"),
    }


def moments(hf, rank, tp, fsdp=1):
    return {
        f"{kind}.{name}": value.asnumpy()
        for kind, shift in MOMENTS.items()
        for name, value in model(hf, rank, tp, fsdp, shift=shift).items()
    }


def assert_values(params, expected):
    for param in params:
        wanted = expected[param.name]
        np.testing.assert_array_equal(param.asnumpy(), getattr(wanted, "asnumpy", lambda w=wanted: w)(), param.name)


def begin(hf, root, tp, fsdp=1):
    def body(group):
        state = model(hf, group.rank, tp, fsdp, blank=True)
        optimizer = ms.nn.AdamWeightDecay(list(state.values()))
        load_hf_checkpoint(hf, state, group=group)
        assert_values(state.values(), model(hf, group.rank, tp, fsdp))
        values = moments(hf, group.rank, tp, fsdp)
        for moment in [*optimizer.moments1, *optimizer.moments2]:
            moment.set_data(ms.Tensor(values[moment.name]))
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, state, optimizer)

    run_ranks(tp * fsdp, body)


def carry_on(hf, root, tp, fsdp=1, **options):
    def body(group):
        state = model(hf, group.rank, tp, fsdp, blank=True)
        optimizer = ms.nn.AdamWeightDecay(list(state.values()))
        with Checkpointer(root, group=group) as ckpt:
            step = ckpt.resume(state, optimizer, **options).step
            assert_values(state.values(), model(hf, group.rank, tp, fsdp))
            assert_values([*optimizer.moments1, *optimizer.moments2], moments(hf, group.rank, tp, fsdp))
            ckpt.save(step + 1, state, optimizer)

    run_ranks(tp * fsdp, body)


def test_tp_2_to_4_to_1_to_hugging_face(hf, root, out):
    begin(hf, root, 2)
    carry_on(hf, root, 4)
    carry_on(hf, root, 1)
    steps = sorted(root.glob("iteration_*"))
    assert [open_checkpoint(step).tensors[QKV].shape[0] for step in steps] == [24, 32, 24]
    assert [open_checkpoint(step).tensors[f"adam_v.{EMBEDDING}"].shape[0] for step in steps] == [102, 104, 101]
    for step in steps:
        assert stored(export_hf(step, out / step.name, config_from=hf)) == stored(hf)


def test_the_marks_survive_an_offline_rewrite(hf, root, tmp_path, out):
    begin(hf, root, 4)
    reshard(root, tmp_path / "merged")
    assert stored(export_hf(tmp_path / "merged", out, config_from=hf)) == stored(hf)


@pytest.mark.parametrize("balanced", [False, True])
def test_fsdp_within_tp(hf, root, out, balanced):
    begin(hf, root, 2, fsdp=2)
    carry_on(hf, root, 4, fsdp=2, balanced=balanced)
    carry_on(hf, root, 2, fsdp=5, balanced=balanced)  # uneven, and across the borders of the parts
    assert stored(export_hf(root, out, config_from=hf)) == stored(hf)


@settings(max_examples=25)
@given(
    tps=st.tuples(*[st.sampled_from([1, 2, 4])] * 2),
    heads=st.lists(st.sampled_from([1, 2, 4, 8]), min_size=2, max_size=3),
    head_size=st.integers(1, 3),
    dim=st.integers(0, 1),
)
def test_any_parts_move_between_tp_sizes(tmp_path_factory, tps, heads, head_size, dim):
    root, lengths = tmp_path_factory.mktemp("fused"), [count * head_size for count in heads]
    plain = unique("w", (sum(lengths), 3))

    def weight(rank, tp, scale):
        whole = fuse_per_rank(np.split(plain, np.cumsum(lengths)[:-1]), heads, tp).swapaxes(0, dim) * scale
        param = sharded("w", whole, (tp,), (-1, 0) if dim else (0, -1), range(tp), rank)
        return {"w": mark_fused(param, lengths, tp, heads=heads, dim=dim)}

    def load(group):
        load_checkpoint(root, state := weight(group.rank, tps[1], 0), group=group)
        assert_values(state.values(), weight(group.rank, tps[1], 1))

    run_ranks(tps[0], lambda group: save_on(group, root, weight(group.rank, tps[0], 1)))
    run_ranks(tps[1], load)
    np.testing.assert_array_equal(open_checkpoint(root).read("w"), plain.swapaxes(0, dim))


def save_on(group, root, state):
    with Checkpointer(root, group=group) as ckpt:
        ckpt.save(1, state)


def rows(rank, tp, count=24, name="w"):
    return sharded(name, unique(name, (count, 16)), (tp,), (0, -1), range(tp), rank)


@pytest.mark.parametrize(
    ("saved_as", "loaded_as", "message"),
    [
        (lambda w: mark_fused(w, (12, 12), 2), lambda w: w, "declare that here too"),
        (lambda w: w, lambda w: mark_fused(w, (12, 12), 2), "without mark_fused"),
        (lambda w: mark_fused(w, (12, 12), 2), lambda w: mark_fused(w, (16, 8), 2), "fused from parts"),
        (lambda w: mark_padded(w, 23), lambda w: mark_padded(w, 22), r"(22, 16) here but (23, 16)"),
    ],
)
def test_marks_that_disagree_are_refused(root, saved_as, loaded_as, message):
    run_ranks(2, lambda group: save_on(group, root, {"w": saved_as(rows(group.rank, 2))}))

    def load(group):
        load_checkpoint(root, {"w": loaded_as(rows(group.rank, 2))}, group=group)

    raises_everywhere(2, load, MismatchError, "'w'", message, "nothing was loaded")


def test_a_mark_must_fit_its_tensor(root):
    for marked in [mark_fused(rows(0, 1), (12, 8), 1), mark_padded(rows(0, 1), 25), mark_padded(rows(0, 1), 2, dim=2)]:
        with pytest.raises(LayoutError, match=r"'w'.*its mark needs"):
            save(root, {"w": marked})
    for parts, tp, heads in [((12, 12), 5, None), ((12, 12), 4, (3, 3)), ((12, 12), 2, (2,)), ((), 1, None)]:
        with pytest.raises(InvalidArgumentError):
            mark_fused(rows(0, 1), parts, tp, heads=heads)


def test_export_refuses_a_mark_that_the_config_contradicts(hf, root, out):
    save(root, imported(hf) | {QKV: mark_fused(rows(0, 1, name=QKV), (8, 8, 8), 1)})
    with pytest.raises(MismatchError, match=r"marked as fused from \(8, 8, 8\).*\(16, 4, 4\)"):
        export_hf(root, out, config_from=hf)


def test_an_unmarked_vocabulary_is_padded_and_trimmed_only_on_request(hf, root, out):
    rules = Conversion(pad_vocab_to=64)
    state = {
        name: np.ones((128, 16) if name in (EMBEDDING, HEAD) else w.shape, "f4") for name, w in imported(hf).items()
    }
    with pytest.raises(MismatchError, match=r"\(128, 16\) here but \(101, 16\)"):
        load_hf_checkpoint(hf, state)
    load_hf_checkpoint(hf, state, rules=rules)
    np.testing.assert_array_equal(state[HEAD], np.pad(HF["lm_head.weight"], ((0, 27), (0, 0))))
    with pytest.raises(MismatchError, match="pad_vocab_to"):  # these could be new tokens
        export_hf(save(root, state), out, config_from=hf)
    assert stored(export_hf(root, out, config_from=hf, rules=rules)) == stored(hf)


def test_a_mark_follows_a_renamed_weight(hf):
    param = mark_fused(parameter(np.zeros((24, 16), "f4"), "qkv"), (16, 4, 4), 1)
    load_hf_checkpoint(hf, {"qkv": param}, rename={QKV: "qkv"})
    np.testing.assert_array_equal(param.asnumpy(), np.concatenate([HF[Q], HF[K], HF[V]]))


@pytest.mark.parametrize("is_saved_marked", [False, True])
def test_the_mark_is_needed_on_both_sides_even_at_tp_1(root, is_saved_marked):
    """Otherwise rows in KV groups would pass for blocks, or the reverse."""
    marked, unmarked = mark_fused(rows(0, 1), (12, 12), 1), rows(0, 1)
    saved, loaded = (marked, unmarked) if is_saved_marked else (unmarked, marked)
    save_on(None, root, {"w": saved})
    with pytest.raises(MismatchError, match="mark_fused"):
        load_checkpoint(root, {"w": loaded})


def test_the_rules_of_an_import_follow_the_weights_through_any_save(hf, root, out):
    def blank():
        return {name: parameter(np.zeros_like(weight), name) for name, weight in imported(hf).items()}

    load_hf_checkpoint(hf, first := blank(), rules=Conversion(qkv="blocks", gate_up="halves"))
    save_on(None, root, first)
    with Checkpointer(root) as ckpt:
        ckpt.resume(second := blank())
        ckpt.save(2, second)
    assert stored(export_hf(root, out, config_from=hf)) == stored(hf)
