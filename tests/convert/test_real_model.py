"""A published model, through pipeline and tensor parallelism and back."""

from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from mindspore.common.initializer import initializer
from mindspore.nn.utils import no_init_parameters

from mindformers_ckpt import (
    Checkpointer,
    export_adapter,
    load_hf_checkpoint,
    mark_padded,
    mark_sharded,
    open_checkpoint,
)
from mindformers_ckpt.offline.export_hf import export_hf
from tests.convert import forward, smollm2
from tests.convert.folders import EMBEDDING, HEAD, HERE, config_of, run, stored, transformers_logits
from tests.support.environments import PEERS_PYTHON
from tests.support.ranks import run_ranks
from tests.support.tensors import cell_of

pytestmark = pytest.mark.slow

LAYERS, HIDDEN, VOCABULARY = 30, 576, 49152
TOKENS = [3, 17, 42, 99, 5, 64, 8, 23]
IN_A_LAYER = {  # the shape, and the dim that TP cuts
    "input_layernorm": ((HIDDEN,), None),
    "pre_mlp_layernorm": ((HIDDEN,), None),
    "self_attention.linear_qkv": ((960, HIDDEN), 0),
    "self_attention.linear_proj": ((HIDDEN, HIDDEN), 1),
    "mlp.linear_fc1": ((3072, HIDDEN), 0),
    "mlp.linear_fc2": ((HIDDEN, 1536), 1),
}


def lazy_stage(rank, pp, tp, vocabulary=VOCABULARY):
    stage = rank // tp
    layers = range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp)
    held = {f"decoder.layers.{n}.{name}.weight": entry for n in layers for name, entry in IN_A_LAYER.items()}
    if stage == 0:
        held[EMBEDDING] = (vocabulary, HIDDEN), 0
    if stage == pp - 1:
        held |= {HEAD: ((vocabulary, HIDDEN), 0), "decoder.final_layernorm.weight": ((HIDDEN,), None)}
    params = []
    for name, (shape, cut) in held.items():
        local = [length // tp if dim == cut else length for dim, length in enumerate(shape)]
        with no_init_parameters():
            param = ms.Parameter(initializer("zeros", local, ms.bfloat16), name=name)
        assert param.has_init
        tensor_map = [0 if dim == cut else -1 for dim in range(len(shape))]
        params.append(mark_sharded(param, shape, (tp,), tensor_map, range(stage * tp, (stage + 1) * tp)))
        if name in (EMBEDDING, HEAD) and vocabulary > VOCABULARY:
            mark_padded(param, VOCABULARY)
    return cell_of(params)


@pytest.fixture(scope="module")
def hub():
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))


def test_smollm2_with_its_own_names_trains_an_adapter_with_no_rules(hub, tmp_path, root):
    stages = smollm2.two_stages()
    load_hf_checkpoint(hub, stages)
    optimizer = smollm2.add_lora(stages, seed=0)
    with Checkpointer(root, base=hub) as ckpt:
        smollm2.train_step(stages, optimizer, TOKENS)
        ckpt.save(1, stages, optimizer, trainable_only=True, extra={"lora_config": {"lora_alpha": smollm2.ALPHA}})
    trained = [param.asnumpy() for param in optimizer.parameters + optimizer.moment2]

    stages = smollm2.two_stages()
    optimizer = smollm2.add_lora(stages, seed=1)
    with Checkpointer(root, base=hub) as ckpt:
        assert ckpt.resume(stages, optimizer).step == 1
        step = ckpt.save(2, stages, optimizer, trainable_only=True).wait()  # it keeps the scale that it resumed with
    adapter = export_adapter(root, tmp_path / "adapter", config_from=hub)
    merged = export_hf(root, tmp_path / "merged", config_from=hub, merge_lora=True, dtype="fp32")

    for param, value in zip(optimizer.parameters + optimizer.moment2, trained, strict=True):
        np.testing.assert_array_equal(param.asnumpy(), value)
    assert sum(file.stat().st_size for file in step.iterdir()) < 4 << 20
    assert "HuggingFaceTB/SmolLM2-135M-Instruct" in (adapter / "adapter_config.json").read_text()
    run([PEERS_PYTHON, HERE / "peer_peft.py", tmp_path / "logits.npz", hub, adapter, merged])
    ours, theirs = smollm2.logits(stages, TOKENS).asnumpy(), np.load(tmp_path / "logits.npz")
    np.testing.assert_allclose(theirs["adapter"], ours, atol=2e-3)
    np.testing.assert_allclose(theirs["merged"], ours, atol=2e-3)
    assert np.abs(theirs["base"] - ours).max() > 0.5


def test_smollm2_goes_through_two_layouts_and_back(hub, tmp_path, root, out):
    size = (hub / "model.safetensors").stat().st_size

    def start(group):
        stage = lazy_stage(group.rank, pp=2, tp=3)
        report = load_hf_checkpoint(hub, stage, group=group)
        assert not report.missing and not report.unexpected
        assert report.bytes_read < 0.33 * size  # a sixth, and whole rows where TP cuts the columns
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, stage)

    def carry_on(group):
        stage = lazy_stage(group.rank, pp=3, tp=2, vocabulary=VOCABULARY + 128)
        with Checkpointer(root, group=group, keep_last=1) as ckpt:
            assert not ckpt.resume(stage).same_layout
            ckpt.save(2, stage)

    run_ranks(6, start)
    run_ranks(6, carry_on)
    export_hf(root, out, config_from=hub, max_shard_bytes=100_000_000)

    assert len(list(out.glob("*.safetensors"))) == 3
    exported = stored(out)
    assert len(exported) == 272
    assert [name for name, entry in stored(hub).items() if exported[name] != entry] == []
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "merges.txt", "generation_config.json"):
        assert (out / name).read_bytes() == (hub / name).read_bytes() and not (out / name).is_symlink()
    original, from_export = transformers_logits(tmp_path, [hub, out])
    np.testing.assert_array_equal(from_export, original)

    reader = open_checkpoint(root)
    assert reader.step == 2
    fused = {name: reader.read(name).astype(np.float32) for name in reader.names()}
    np.testing.assert_allclose(forward.logits(fused, config_of(hub), TOKENS), original, atol=2e-3)
