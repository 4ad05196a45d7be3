"""A small job, and the ways in which it may change between two saves. Each gets the job and a seeded generator."""

from collections import OrderedDict

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.utils.parametrize import register_parametrization

from mindformers_ckpt import mark_fused, mark_padded, renumber_layers

CHANGES, ON_A_MESH = [], []


class Job:
    def __init__(self, mesh=None):
        torch.manual_seed(0)
        self.model, self.mesh = nn.Module(), mesh
        self.model.layers = nn.ModuleList(nn.Linear(4, 4, bias=number != 1) for number in range(3))
        self.model.norm = nn.LayerNorm(4)
        self.model.norm.register_buffer("mean", torch.rand(4))
        self.model.norm.register_buffer("cache", torch.rand(4), persistent=False)
        for layer in self.model.layers if mesh else ():
            layer.weight = nn.Parameter(distribute_tensor(layer.weight.data, mesh, [Shard(0)]))
        self.new_optimizer()
        self.train()

    def new_optimizer(self):
        first, *others = self.model.parameters()
        self.optimizer = torch.optim.AdamW([{"params": [first]}, {"params": others}], foreach=False)

    def train(self):
        for weight in self.model.parameters():
            weight.grad = torch.ones_like(weight)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weight(self, chance):
        """A Module, and the key and the object of one of its weights."""
        places = [(one, key) for one in self.model.modules() for key, _ in one.named_parameters(recurse=False)]
        module, key = chance.choice([place for place in places if type(getattr(*place)) is not DTensor])
        return module, key, getattr(module, key)

    def tensor(self, chance):
        """A weight, a buffer or some state that is no DTensor."""
        state = [one for own in self.optimizer.state.values() for one in own.values()]
        every = [*self.model.parameters(), *self.model.buffers(), *state]
        return chance.choice([one for one in every if type(one) in (torch.Tensor, nn.Parameter) and one.ndim])

    def state(self, chance):
        return chance.choice([own for own in self.optimizer.state.values() if own] or [{}])

    def replace(self, module, key, new):
        """Put another weight in one's place, in the optimizer too."""
        old = getattr(module, key)
        setattr(module, key, new)
        if not any(one is old for one in self.model.parameters()):
            for group in self.optimizer.param_groups:
                group["params"] = [new if one is old else one for one in group["params"]]
            self.optimizer.state[new] = self.optimizer.state.pop(old, {})


def change(function):
    CHANGES.append(function)
    return function


def change_on_a_mesh(function):
    ON_A_MESH.append(function)
    return function


@change
def replace_a_weight(job, chance):
    module, key, weight = job.weight(chance)
    job.replace(module, key, nn.Parameter(torch.rand(weight.shape)))


@change
def replace_a_weight_behind_the_optimizer(job, chance):
    module, key, weight = job.weight(chance)
    setattr(module, key, nn.Parameter(torch.rand(weight.shape)))


@change
def exchange_two_weights(job, chance):
    first, _, last = job.model.layers[:3]
    first.weight, last.weight = last.weight, first.weight


@change
def assign_data(job, chance):
    tensor = job.tensor(chance)
    tensor.data = torch.rand(tensor.shape)


@change
def assign_data_of_another_shape(job, chance):
    job.tensor(chance).data = torch.rand(2, chance.randint(0, 3))


@change
def set_another_storage(job, chance):
    tensor = job.tensor(chance)
    with torch.no_grad():
        tensor.set_(torch.rand(64).to(tensor.dtype).untyped_storage(), 3, tensor.shape)


@change
def resize(job, chance):
    job.model.norm.mean.resize_(chance.randint(5, 9)).uniform_()


@change
def cast_one(job, chance):
    tensor = job.tensor(chance)
    tensor.data = tensor.data.to(torch.float64)


@change
def cast_to_a_dtype_of_the_same_width(job, chance):
    job.model.norm.mean = job.model.norm.mean.view(torch.int32)


@change
def cast_all(job, chance):
    job.model.to(torch.float16)


@change
def transpose_a_storage(job, chance):
    weight = job.model.layers[0].weight
    local = getattr(weight, "_local_tensor", weight)
    local.data = local.data.t().contiguous().t()


@change
def broadcast(job, chance):
    tensor = job.tensor(chance)
    tensor.data = torch.rand(()).expand(tensor.shape)


@change
def swap_contents(job, chance):
    torch.utils.swap_tensors(job.model.norm.mean, torch.rand(3))


@change
def negate_lazily(job, chance):
    job.model.norm.mean = job.model.norm.mean._neg_view()


@change
def move_to_meta(job, chance):
    job.model.norm.mean = job.model.norm.mean.to("meta")


@change
def make_sparse(job, chance):
    job.model.norm.mean = job.model.norm.mean.to_sparse()


@change
def make_nested(job, chance):
    job.model.norm.mean = torch.nested.nested_tensor([torch.rand(2), torch.rand(3)])


@change
def parametrize(job, chance):
    register_parametrization(job.model.norm, "weight", nn.Softplus())


@change
def release_a_storage(job, chance):
    job.tensor(chance).untyped_storage().resize_(chance.choice([0, 2]))


@change
def freeze(job, chance):
    job.weight(chance)[2].requires_grad_(False)


@change
def tie(job, chance):
    job.model.layers[1].weight = job.model.layers[0].weight
    for group in job.optimizer.param_groups:
        group["params"] = [one for one in group["params"] if any(one is own for own in job.model.parameters())]


@change
def untie(job, chance):
    job.model.layers[1].weight = nn.Parameter(job.model.layers[1].weight.detach() + 1)


@change
def share_a_module(job, chance):
    job.model.again = job.model.norm


@change
def fill_an_empty_place(job, chance):
    job.model.layers[1].bias = nn.Parameter(torch.rand(4))


@change
def add_a_buffer(job, chance):
    job.weight(chance)[0].register_buffer(f"buffer{chance.randint(0, 2)}", torch.rand(2))


@change
def empty_a_buffer(job, chance):
    job.model.norm.mean = None


@change
def exchange_which_buffer_persists(job, chance):
    job.model.norm._non_persistent_buffers_set ^= {"mean", "cache"}


@change
def move_a_buffer_to_another_module(job, chance):
    job.model.layers.register_buffer("mean", job.model.norm._buffers.pop("mean"))


@change
def add_a_module(job, chance):
    job.model.layers.append(nn.Linear(2, 2))


if hasattr(torch.jit, "script"):  # PyTorch 2.16 has dropped TorchScript

    @change
    def add_a_scripted_module(job, chance):
        job.model.layers.append(torch.jit.script(nn.Linear(2, 2)))


@change
def remove_a_module(job, chance):
    job.model.layers[2] = None
    job.new_optimizer()


@change
def rename_a_module(job, chance):
    modules = job.model.layers._modules
    job.model.layers._modules = {key.replace("2", "7"): one for key, one in modules.items()}


@change
def reorder_a_table(job, chance):
    table = job.model.norm._parameters = OrderedDict(job.model.norm._parameters)
    table.move_to_end(next(iter(table)))


@change
def renumber(job, chance):
    renumber_layers(job.model, 4)


def _doubling(module, state, prefix, _):
    state[f"{prefix}doubled"] = module.weight.detach() * 2


@change
def add_a_hook(job, chance):
    job.model.norm.register_state_dict_post_hook(_doubling)


@change
def add_a_hook_that_runs_first(job, chance):
    job.model.norm.register_state_dict_pre_hook(lambda module, *_: module.mean.fill_(7))


@change
def patch_state_dict(job, chance):
    job.model.state_dict = lambda: nn.Module.state_dict(job.model) | {"patched": torch.ones(1)}


class _WithExtraState(nn.LayerNorm):
    def get_extra_state(self):
        return {"count": 3}


@change
def change_a_class(job, chance):
    job.model.norm.__class__ = _WithExtraState


@change
def mark(job, chance):
    mark_padded(job.model.norm.bias, chance.randint(1, 3))


@change
def mark_and_replace(job, chance):
    mark_fused(job.model.norm.weight, (2, 2), 1)
    job.replace(job.model.norm, "weight", nn.Parameter(torch.rand(4)))


@change
def attach_a_master(job, chance):
    weight = job.weight(chance)[2]
    weight.main_param = weight.detach().double()


@change
def add_a_group(job, chance):
    job.model.layers.append(layer := nn.Linear(2, 2))
    job.optimizer.add_param_group({"params": list(layer.parameters()), "lr": 0.5})


@change
def move_a_weight_to_another_group(job, chance):
    first, second = job.optimizer.param_groups[:2]
    first["params"].append(second["params"].pop(0))
    first["lr"] = 0.25


@change
def change_a_rate(job, chance):
    chance.choice(job.optimizer.param_groups)["lr"] = chance.random()


@change
def add_a_long_setting(job, chance):
    job.optimizer.param_groups[1]["name"] = "decayed " * chance.randint(50, 200)


@change
def exchange_two_states(job, chance):
    state, (first, second) = job.optimizer.state, (job.model.norm.weight, job.model.norm.bias)
    state[first]["exp_avg"] = torch.rand(4)
    job.optimizer.state = type(state)(dict, {{first: second, second: first}.get(k, k): v for k, v in state.items()})


@change
def add_state(job, chance):
    job.state(chance)["more"] = chance.choice([torch.rand(3), 7, None, [torch.rand(2)]])


@change
def drop_state(job, chance):
    job.state(chance).clear()


@change
def turn_a_count_into_a_number(job, chance):
    job.state(chance)["step"] = 5


@change
def load_the_optimizer(job, chance):
    job.optimizer.load_state_dict(job.optimizer.state_dict())


@change
def load_the_model_by_assigning(job, chance):
    job.model.load_state_dict({key: one + 1 for key, one in job.model.state_dict().items()}, assign=True)
    job.new_optimizer()


@change
def hook_the_optimizer(job, chance):
    job.optimizer.register_state_dict_post_hook(lambda _, state: state | {"epoch": 2})


@change
def use_another_kind_of_optimizer(job, chance):
    job.optimizer.__class__ = torch.optim.NAdam


@change
def drop_the_optimizer(job, chance):
    job.optimizer = None


@change
def train(job, chance):
    job.train()


def _redistribute(job, chance, placement, mesh=None):
    layer = chance.choice(job.model.layers[:2])
    new = distribute_tensor(layer.weight.detach().full_tensor(), mesh or job.mesh, [placement])
    job.replace(layer, "weight", nn.Parameter(new))


@change_on_a_mesh
def cut_another_dim(job, chance):
    _redistribute(job, chance, Shard(1))


@change_on_a_mesh
def replicate(job, chance):
    _redistribute(job, chance, Replicate())


@change_on_a_mesh
def move_to_a_new_mesh(job, chance):
    _redistribute(job, chance, Shard(0), init_device_mesh("cpu", (2,)))


def _change_spec(job, **fields):
    weight = job.model.layers[0].weight
    spec = weight._spec
    weight._spec = type(spec)(
        **{"mesh": spec.mesh, "placements": spec.placements} | fields, tensor_meta=spec.tensor_meta
    )


@change_on_a_mesh
def reverse_the_ranks(job, chance):
    _change_spec(job, mesh=type(job.mesh)("cpu", [1, 0], _init_backend=False))


@change_on_a_mesh
def declare_partial_sums(job, chance):
    _change_spec(job, placements=(Partial(),))


@change_on_a_mesh
def replace_a_local_part(job, chance):
    weight = job.model.layers[0].weight
    weight._local_tensor = weight._local_tensor + 1


@change_on_a_mesh
def release_a_local_part(job, chance):
    job.model.layers[0].weight._local_tensor.untyped_storage().resize_(0)


@change_on_a_mesh
def freeze_a_dtensor(job, chance):
    job.model.layers[0].weight.requires_grad_(False)


@change_on_a_mesh
def mark_a_dtensor(job, chance):
    mark_padded(job.model.layers[0].weight, 3)


@change_on_a_mesh
def gather_a_weight(job, chance):
    layer = job.model.layers[0]
    job.replace(layer, "weight", nn.Parameter(layer.weight.detach().full_tensor()))
