import ml_dtypes
import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, MismatchError, load_checkpoint, save_checkpoint
from mindformers_ckpt.layout.dtypes import DTYPES
from tests.support.oracle import unique
from tests.support.tensors import parameter, raw_bytes

STORED = {"enc.w": unique("a", (3,)), "enc.ids": np.arange(3), "head.w": unique("b", (3,))}


@pytest.fixture(autouse=True)
def _saved(root):
    save_checkpoint(
        1,
        STORED,
        {"adam_m.enc.w": STORED["enc.w"] * 2, "adam_m.head.w": STORED["head.w"] * 2},
        save_checkpoint_path=root,
    )


def blank(*names):
    return {name: np.zeros(3, "i8" if name.endswith("ids") else "f4") for name in names}


def resume(root, *job, **options):
    with Checkpointer(root) as ckpt:
        return ckpt.resume(*job, **options)


def test_stored_weights_that_nobody_wants_stop_resume_but_not_load_checkpoint(root, caplog):
    with pytest.raises(MismatchError, match=r"no rank has a place for 'head\.w'"):
        resume(root, blank("enc.w", "enc.ids"))
    assert load_checkpoint(root, blank("enc.w", "enc.ids")).unexpected == ["head.w"]
    assert "'head.w'" in caplog.text


def test_not_strict(root):
    target = blank("enc.w", "new.w")
    report = resume(root, target, strict=False)
    assert (report.loaded, report.missing, report.unexpected) == (["enc.w"], ["new.w"], ["enc.ids", "head.w"])
    assert target["enc.w"].tolist() == STORED["enc.w"].tolist() and not target["new.w"].any()
    assert report.bytes_read >= 12
    with pytest.raises(MismatchError, match="none of its tensors"):
        resume(root, blank("other.w"), strict=False)


@pytest.mark.parametrize(
    "options", [{"include": "enc.*"}, {"exclude": ["head.*"]}, {"include": ["*"], "exclude": "head.?"}]
)
def test_patterns_take_optimizer_state_along(root, options):
    weights, moments = (
        blank("enc.w", "enc.ids") | {"head.w": np.zeros(9)},
        blank("adam_m.enc.w") | {"adam_m.head.w": np.zeros(9)},
    )
    assert resume(root, weights, moments, **options).loaded == ["enc.w", "enc.ids", "adam_m.enc.w"]


@pytest.mark.parametrize(
    "rename",
    [{"enc": "model.encoder"}, {"enc.": "model.encoder.", "hea": "x"}, lambda n: n.replace("enc", "model.encoder")],
)
def test_renames_take_optimizer_state_along(root, rename):
    weights, moments = (
        blank("model.encoder.w", "model.encoder.ids", "head.w"),
        blank("adam_m.model.encoder.w", "adam_m.head.w"),
    )
    report = resume(root, weights, moments, rename=rename)
    assert report.renamed["enc.w"] == "model.encoder.w" and len(report.renamed) == 3
    assert moments["adam_m.model.encoder.w"].tolist() == (STORED["enc.w"] * 2).tolist()


def test_a_rename_may_drop_a_prefix_but_not_merge_names(root):
    assert load_checkpoint(root, blank("w"), rename={"enc": ""}).loaded == ["w"]
    with pytest.raises(MismatchError, match="rename turns both"):
        load_checkpoint(root, blank("head.w"), rename={"enc": "head"})


@pytest.mark.usefixtures("transfer_path")
def test_a_cast_is_asked_for_and_only_between_floats(root):
    target = {"enc.w": parameter(np.zeros(3, ml_dtypes.bfloat16), "enc.w")}
    assert load_checkpoint(root, target, cast=True).cast == {"enc.w": ("float32", "bfloat16")}
    assert raw_bytes(target["enc.w"]) == STORED["enc.w"].astype(ml_dtypes.bfloat16).tobytes()
    with pytest.raises(MismatchError, match="float32 here but int64 there"):
        load_checkpoint(root, {"enc.ids": np.zeros(3, "f4")}, cast=True)


def test_a_cast_that_would_overflow_is_refused(root):
    save_checkpoint(2, {"w": np.array([1, 1e6], "f4"), "mask": np.array([-np.inf, 1], "f4")}, save_checkpoint_path=root)
    assert load_checkpoint(root, {"mask": np.zeros(2, "f2")}, cast=True).loaded == ["mask"]
    for dtype in (np.float16, ml_dtypes.float8_e4m3fn):
        with pytest.raises(MismatchError, match=r"'w'.* too large for"):
            load_checkpoint(root, {"w": np.zeros(2, dtype)}, cast=True)


@pytest.mark.parametrize("old", DTYPES)
def test_a_cast_needs_no_permission_exactly_where_it_loses_nothing(root, old):
    kind = DTYPES[old].numpy
    bits = np.random.default_rng(0).integers(0, 2 if old == "bool" else 256, 4096 * kind.itemsize, np.uint8)
    values = bits.view(kind)[np.isfinite(bits.view(kind))]
    save_checkpoint(2, {"w": values}, save_checkpoint_path=root)
    for new, dtype in DTYPES.items():
        is_alike = (dtype.is_float and DTYPES[old].is_float) or {dtype.numpy.kind, kind.kind} <= {"i", "u"}
        with np.errstate(all="ignore"):
            is_exact = old == new or (is_alike and values.astype(dtype.numpy).tolist() == values.tolist())
        target = {"w": np.zeros(values.shape, dtype.numpy)}
        if is_exact:
            assert load_checkpoint(root, target).cast == ({} if old == new else {"w": (old, new)})
            assert target["w"].tolist() == values.tolist()
        else:
            with pytest.raises(MismatchError, match=f"{new} here but {old} there"):
                load_checkpoint(root, target)


@pytest.mark.parametrize("added", ["enc.lora_a", "enc.weight1_lora_b", "mtp.0.w", "enc.indexer.w"])
def test_a_whole_new_add_on_starts_fresh_but_not_in_the_runs_own_root(root, tmp_path, added):
    job = blank(*STORED, added), blank(f"adam_m.{added}")
    assert resume(tmp_path / "other", *job, path=root).missing == [added, f"adam_m.{added}"]
    with pytest.raises(MismatchError, match="it lacks"):
        resume(root, *job)
    save_checkpoint(2, *job, save_checkpoint_path=root)
    with pytest.raises(MismatchError, match=r"it lacks 'second\."):
        load_checkpoint(root, blank(*STORED, added, f"second.{added}"))


def test_multi_token_prediction_may_be_left_off_but_not_an_adapter(root, tmp_path):
    save_checkpoint(2, blank("w", "mtp.0.w"), save_checkpoint_path=root)
    assert resume(tmp_path / "other", blank("w"), path=root).unexpected == ["mtp.0.w"]
    save_checkpoint(3, blank("w", "x.lora_a"), save_checkpoint_path=root)
    with pytest.raises(MismatchError, match="no rank has a place"):
        resume(tmp_path / "other", blank("w"), path=root)
