"""The types of what a training script hands over. They are protocols, so that naming them imports no framework."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol


class Tensor(Protocol):
    """A framework's tensor, Parameter or DTensor, or a NumPy array.

    Every dtype that the framework and safetensors share can be saved, including bfloat16 and float8. An array may have
    any strides and byte order. A read-only or broadcast one can be saved, but not loaded into. hyper-parallel's
    DTensors are read without importing it, and its `RaggedShard` is a flat range.

    Under PyTorch, a subclass that wraps one tensor, such as torchao's float8 weights, is stored as that tensor. One
    that wraps several, such as a quantized weight, is stored as `<weight>.<attribute>` for each, and must be in a stage
    or in an optimizer's state. These are refused:

    | What | What to do |
    |---|---|
    | A tensor on the meta device, or a lazy layer at a save | Call `to_empty()`, or call the layer once. |
    | A tensor whose storage was released | Bring it back first. |
    | A sparse, nested or lazily conjugated tensor | Call `to_dense()`, `to_padded_tensor()` or `clone()`. |
    | A `complex128` tensor | Keep its `view_as_real` in its place. |
    | A subclass that cannot be flattened | Give it `__tensor_flatten__`. |
    | A `Partial` placement, or a strided one that leaves a rank several blocks | Redistribute it. |
    | FSDP1's flat parameters in a mapping | Pass the wrapped Module. |
    | `state_dict` hooks or load pre-hooks on weights that FSDP1 or ZeRO-3 has flattened | Use `fully_shard`. |
    | ZeRO's state on NVMe, or offloaded in part | Offload all of it to the CPU, or none. |
    | Weights that ZeRO-3 has on NVMe, or has quantized | Offload them to the CPU, unquantized. |
    | An optimizer's parameter that is in no stage | Pass every stage, or set its weight's `main_param`. |
    | Other objects than builtins and tensors in an optimizer's state | Keep builtins there. |

    A jagged tensor in a stage, and an optimizer whose `state_dict` gives its offloaded copies, need nothing.
    """

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> object: ...


class Module(Protocol):
    """A MindSpore Cell or a PyTorch Module, or an optimizer of either framework.

    **Models.** One that FSDP has left unsharded is resharded first. Extra state and other entries that are not tensors
    are stored as values. If the model has `state_dict` hooks or overrides, its entries are stored, and a load ends with
    its `load_state_dict`. Load hooks run once all tensors are filled, and may create or resize buffers. Every rank
    calls such code once for each save or load, so it may be collective.

    Under PyTorch a tied weight is stored under each of its names, so it loads into a pipeline that keeps the two apart.
    Two stages of one rank may share a name if their values are equal. If two Parameters of one Cell share a name, all
    of that Cell's are stored under their paths. A moving average inside a stage needs other names than the weights
    have, and is sharded like them if it was cloned or deep-copied after they were marked.

    A mapping of only a PEFT model's adapters may have that model as its attribute `module`. The checkpoint then
    describes the whole model, so that it exports as if it had been saved from there.

    **MindSpore's optimizers.** Those of `nn`, `experimental.optim` and `mint.optim` work, as do your subclasses and an
    optimizer inside a stage, as in `TrainOneStepCell`. State is stored as `<kind>.<weight>`. It finds its weight by
    identity, so renaming or wrapping the model later does not part them. A group's rate is stored as
    `learning_rate.<weight>`, and counters in which the optimizers of a list differ as `global_step.<weight>`. Format 1
    and MindSpore's own files have MindSpore's names, and load under those. What format 1 did not know to be sharded
    resumes on the layout that saved it, and reshards from the next save on.

    **PyTorch's optimizers.** The optimizers inside a wrapper are saved, so a checkpoint also loads without it. One with
    its own `state_dict` or hooks is asked for its state. Master copies are stored as `main_param.<weight>`, and a
    group's settings as `settings_<optimizer>.<weight>`. State that only one replica keeps, as Muon's under HSDP, is
    loaded into every replica. torchao's low-bit state loads exactly where the shards are whole blocks of rows; on other
    layouts each rank quantizes its shard anew or keeps it plain. A list of schedulers with equal states loads into any
    number of schedulers and groups. torch_npu's `NpuFused` optimizers rebuild their private copy of the state.
    """

    @property
    def state_dict(self) -> Callable[..., Mapping[str, object]]: ...


class PipelineStage(Protocol):
    """One of PyTorch's pipeline stages."""

    @property
    def submod(self) -> Module: ...


_Part = Module | PipelineStage | Mapping[str, Tensor]
Stages = _Part | Sequence[_Part]  # this rank's part of the model
Optimizers = Module | Mapping[str, Tensor] | Sequence[Module | Mapping[str, Tensor]]
