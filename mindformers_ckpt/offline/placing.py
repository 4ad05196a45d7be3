"""Laying a checkpoint's tensors out on a target layout, as a job with that layout would hold them."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from math import prod

from msgspec.structs import replace

from mindformers_ckpt.arguments import as_list
from mindformers_ckpt.errors import some_of
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.box import Shape, with_dim
from mindformers_ckpt.layout.merge import GlobalTensor, JobLayout, Layout
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.layout.sharding import UNSHARDED, Sharding
from mindformers_ckpt.offline.stages import as_ranges, layer_of
from mindformers_ckpt.offline.target import AXES, Axis, LayoutRule, TargetLayout

_COLUMNS = ("linear_qkv", "linear_qb", "linear_kvb", "linear_q_up_proj", "linear_kv_up_proj", "linear_fc1")
_ROWS = ("linear_proj", "linear_fc2")
_VOCABULARY = ("word_embeddings", "output_layer")

# How MindFormers cuts its GPT models. The first match counts.
_DEFAULT_RULES = (
    LayoutRule(tuple(f"*.{leaf}" for leaf in ("expert_bias", "tid2eid", *names.SCRATCH)), {}),
    LayoutRule(("*.experts.weight1", "*.experts.weight2"), {"ep": 0, "fsdp": 0}),
    LayoutRule(
        tuple(f"*{module}.{leaf}" for module in _COLUMNS + _VOCABULARY for leaf in ("weight", "bias", "lora_b")),
        {"tp": 0, "fsdp": 0},
    ),
    LayoutRule(tuple(f"*{module}.{leaf}" for module in _ROWS for leaf in ("weight", "lora_a")), {"tp": 1, "fsdp": 0}),
    LayoutRule("*", {"fsdp": 0}),
)


class Placer:
    """After `place`, `problems` says why the layout cannot be used, and `notes` what may surprise."""

    def __init__(self, tensors: Sequence[GlobalTensor], target: TargetLayout) -> None:
        self._tensors, self._target = tensors, target
        self._weights = {tensor.name: tensor for tensor in tensors if tensor.role == MODEL}
        self._layouts: dict[tuple[Sharding, int | None], int] = {}
        self._uncut: dict[Axis, list[str]] = defaultdict(list)
        self._used_axes: set[Axis] = set()
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._stack, self._stage_of_layer = self._split_layers()

    def place(self) -> JobLayout:
        target = self._target
        placed = tuple(self._place(tensor) for tensor in self._tensors)
        for rule in target.rules:
            if not any(_matches(rule, name) for name in self._weights):
                self.problems.append(f"the rule for {rule.match!r} matches no weight")
        for axis in AXES:
            self._judge(axis, self._uncut[axis])
        return JobLayout(target.world_size, tuple(self._layout(*key) for key in self._layouts), placed)

    def _judge(self, axis: Axis, uncut: list[str]) -> None:
        """A model replicates what FSDP cannot divide, and pads its vocabulary; other dims have to divide."""
        stated = f"{axis}={getattr(self._target, axis)}"
        misfits = [name for name in uncut if axis != "fsdp" and not any(word in name for word in _VOCABULARY)]
        if misfits:
            self.problems.append(f"{stated} does not divide {some_of(misfits, 2)}; a rule can say how to split them")
        elif uncut:
            self.notes.append(f"{axis} does not divide {some_of(uncut, 2)}, so it leaves them uncut")
        elif getattr(self._target, axis) > 1 and axis not in self._used_axes:
            self.notes.append(f"{stated} cuts no tensor, as it knows none of the names; give rules in a layout file")

    def _split_layers(self) -> tuple[str, dict[int, int]]:
        """Only the longest stack of layers is spread over the stages."""
        stacks: dict[str, set[int]] = defaultdict(set)
        for stack, number in filter(None, map(layer_of, self._weights)):
            stacks[stack].add(number)
        stack = max(stacks, key=lambda name: (len(stacks[name]), "mtp" not in name), default="")
        layers, target = sorted(stacks[stack]), self._target
        if stated := target.stated_stages():
            if sorted(stated) != layers:
                named, stored = as_ranges(sorted(stated)), as_ranges(layers) or "none"
                self.problems.append(f"layers_per_stage names layers {named}, but the checkpoint has {stored}")
            return stack, stated
        chunks = target.pp * target.interleave
        if 0 < len(layers) < chunks:
            self.problems.append(f"{len(layers)} layers are too few for pp x interleave = {chunks} chunks")
        if len(layers) < chunks:
            return stack, {}
        grid = Sharding((chunks,), ((0,),)).grid((len(layers),))
        return stack, {
            layer: chunk % target.pp for chunk in range(chunks) for layer in layers[grid.box(chunk).slices[0]]
        }

    def _place(self, tensor: GlobalTensor) -> GlobalTensor:
        """Optimizer state is on its weight's stage, and is cut like it if it has its shape."""
        owner = tensor.name if tensor.role == MODEL else names.weight_of(tensor.name, self._weights)
        if owner is None:
            return self._placed(tensor, UNSHARDED, None)
        rules = [rule for rule in self._target.rules if _matches(rule, owner)]
        stage = next((r.stage % self._target.pp for r in rules if r.stage is not None), self._default_stage(owner))
        if tensor.shape != self._weights[owner].shape:
            return self._placed(tensor, UNSHARDED, stage)
        splits = [rule.split for rule in rules if rule.split is not None]
        split, is_stated = splits[0] if splits else self._default_split(owner), bool(splits)
        dims = self._valid_dims(tensor, split, is_stated)
        tensor = self._repacked(tensor, dims.get("tp"))
        return self._placed(tensor, self._sharding(tensor, dims, is_stated), stage)

    def _placed(self, tensor: GlobalTensor, sharding: Sharding, stage: int | None) -> GlobalTensor:
        return replace(tensor, layouts=(self._layouts.setdefault((sharding, stage), len(self._layouts)),))

    def _default_split(self, name: str) -> dict[Axis, int]:
        module, found, _ = name.partition("linear_qkv.")
        if (
            found and f"{module}linear_kvb.weight" in self._weights
        ):  # latent attention does not cut its first projection
            return {"fsdp": 0}
        return next(rule.split or {} for rule in _DEFAULT_RULES if _matches(rule, name))

    def _default_stage(self, name: str) -> int:
        last = self._target.pp - 1
        if (layer := layer_of(name)) is None:
            return 0 if any(word in name for word in ("embed", "wte", "wpe")) else last
        if layer[0] == self._stack:
            return self._stage_of_layer.get(layer[1], 0)
        return last if "mtp" in layer[0] else 0

    def _valid_dims(self, tensor: GlobalTensor, split: dict[Axis, int], is_stated: bool) -> dict[Axis, int]:
        ndim = len(tensor.shape)
        dims = {axis: dim % ndim for axis, dim in split.items() if -ndim <= dim < ndim}
        if is_stated and len(dims) < len(split) and tensor.role == MODEL:
            self.problems.append(f"a rule splits {tensor.name!r} by {split}, but its shape is {tensor.shape}")
        return dims

    def _repacked(self, tensor: GlobalTensor, tp_dim: int | None) -> GlobalTensor:
        """A tensor that was fused per rank is fused again for the new ranks. Padding stays as it is."""
        old = tensor.packing
        if old is None or (len(old.parts) == 1 and old.groups == 1):
            return tensor
        groups = self._target.tp if tp_dim == old.dim else 1
        heads_were_given = set(old.heads) != {old.groups}
        try:
            packing = Packing(old.dim, old.parts, old.heads if heads_were_given else (groups,) * len(old.parts), groups)
        except ValueError as error:
            self.problems.append(f"{tensor.name!r} is fused per rank, and its {error}")
            return tensor
        return replace(tensor, packing=packing, shape=with_dim(tensor.shape, old.dim, packing.packed_length))

    def _sharding(self, tensor: GlobalTensor, dims: dict[Axis, int], is_stated: bool) -> Sharding:
        """The mesh is (fsdp, tp), or (fsdp, ep) for experts. Only a stated rule may cut unevenly."""
        target = self._target
        inner = target.ep if "ep" in dims else target.tp
        mesh = target.stage_size // inner, inner
        cuts: list[Shape] = [()] * len(tensor.shape)
        for axis in AXES:
            position = 0 if axis == "fsdp" else 1
            if axis not in dims or mesh[position] == 1:
                continue
            cut = (*cuts[dims[axis]], position)
            if is_stated or tensor.shape[dims[axis]] % prod(mesh[index] for index in cut) == 0:
                cuts[dims[axis]] = cut
                self._used_axes.add(axis)
            elif tensor.role == MODEL:
                self._uncut[axis].append(tensor.name)
        while cuts and not cuts[-1]:
            cuts.pop()
        return Sharding(mesh, tuple(cuts)) if cuts else UNSHARDED

    def _layout(self, sharding: Sharding, stage: int | None) -> Layout:
        """With no stage, on every rank, as the optimizer's counter is."""
        size = self._target.stage_size
        stages = range(self._target.pp) if stage is None else [stage]
        meshes = [tuple(range(number * size, (number + 1) * size)) for number in stages]
        return Layout(sharding, tuple(meshes if sharding.axes else ((rank,) for mesh in meshes for rank in mesh)))


def _matches(rule: LayoutRule, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in as_list("match", rule.match, str))
