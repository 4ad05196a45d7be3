"""Modules, optimizers, wrappers and other objects that keep their state in all the ways that real ones do."""

import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor


def whole(tensor):
    tensor = tensor.detach()
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return getattr(tensor, "_tensor", tensor).clone()  # as torchao's float8 weights have their values


def like(weight, values):
    """Whole values, sharded as a weight is."""
    values = values.to(weight.dtype)
    if not isinstance(weight, DTensor):
        return values
    return distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)


def gathered(tensor):
    is_sharded = isinstance(tensor, DTensor)
    return tensor.redistribute(placements=[Replicate()] * tensor.device_mesh.ndim) if is_sharded else tensor


class Plain(nn.Module):
    """`advance` moves what it has besides weights, and returns a number that depends on all of that."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(10, 3))

    def advance(self):
        return 1.0

    def forward(self, inputs):
        return inputs @ self.weight.T


class Fused(Plain):
    """Trains one weight and shows it as two, as torchtitan's attention does. Its hooks are collective."""

    def __init__(self):
        super().__init__()
        self.register_state_dict_post_hook(Fused.split)
        self.register_load_state_dict_pre_hook(Fused.join)

    def split(self, entries, prefix, _):
        both = gathered(entries.pop(prefix + "weight"))
        entries[prefix + "q"], entries[prefix + "k"] = (one.contiguous() for one in both.view(5, 2, 3).unbind(1))

    def join(self, entries, prefix, *_):
        entries[prefix + "weight"] = torch.stack([entries.pop(prefix + key) for key in "qk"], 1).view(10, 3)


class WithHistory(Plain):
    """Has extra state that grows, as an FP8 layer's does."""

    def __init__(self):
        super().__init__()
        self.history = []

    def advance(self):
        self.history.append(len(self.history) + 1)
        return float(sum(self.history))

    def get_extra_state(self):
        return torch.tensor(self.history, dtype=torch.uint8) if self.history else None

    def set_extra_state(self, state):
        self.history = [] if state is None else state.tolist()


class Derived(Plain):
    """Computes an attribute from a buffer after each load."""

    def __init__(self):
        super().__init__()
        self.register_buffer("log_scale", torch.rand(()))
        self.derive()
        self.register_load_state_dict_post_hook(Derived.derive)

    def derive(self, _=None):
        self.scale = self.log_scale.exp().item()

    def advance(self):
        scale = self.scale
        self.log_scale += 0.25
        self.derive()
        return scale


class Overriding(Plain):
    """Stores its weight negated, and a count that is no tensor."""

    count = 0

    def advance(self):
        self.count += 1
        return float(self.count)

    def _save_to_state_dict(self, entries, prefix, keep_vars):
        entries[prefix + "weight"], entries[prefix + "count"] = -self.weight.detach(), self.count

    def _load_from_state_dict(self, entries, prefix, *rest):
        self.count, entries[prefix + "weight"] = entries.pop(prefix + "count"), -entries[prefix + "weight"]
        super()._load_from_state_dict(entries, prefix, *rest)


class Growing(Plain):
    """Has a buffer that takes whatever length is loaded, as an observer's does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.ones(0))

    def advance(self):
        self.seen = torch.cat([self.seen, self.seen.sum()[None] + 1])
        return self.seen.sum().item()

    def _load_from_state_dict(self, entries, prefix, *rest):
        self.seen = torch.empty_like(entries[prefix + "seen"])
        super()._load_from_state_dict(entries, prefix, *rest)


class AdamW(optim.Optimizer):
    """Counts its steps in its groups, as hyper-parallel's does."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"amsgrad": False, "maximize": False})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            count = group["step"] = (group.get("step") or 0) + 1
            first, second = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                mean = state.setdefault("exp_avg", torch.zeros_like(weight)).lerp_(weight.grad, 1 - first)
                square = state.setdefault("exp_avg_sq", torch.zeros_like(weight)).lerp_(weight.grad**2, 1 - second)
                update = mean / (1 - first**count) / ((square / (1 - second**count)).sqrt() + group["eps"])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * update)


class Remembering(optim.Optimizer):
    """Keeps a list of gradients and a number for each weight, a flag in its groups, and a count that is no weight's."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "is_odd": False})

    @torch.no_grad()
    def step(self, closure=None):
        total = self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["is_odd"] = not group["is_odd"]
            for weight in group["params"]:
                state = self.state[weight]
                state["recent"] = [*state.get("recent", [])[-1:], weight.grad.clone()]
                state["count"] = state.get("count", 0) + 1
                weight -= group["lr"] * sum(state["recent"]) / (state["count"] + total + group["is_odd"])


class Swapping(optim.Optimizer):
    """Releases its momentum's storage between steps, and keeps the values in a mirror that `state_dict` shows."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self._mirrors = {}

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["momentum"] = 0.5 * self._mirrors.get(id(weight), 0) + weight.grad
                weight -= group["lr"] * self.state[weight]["momentum"]
        self._swap_out()

    def state_dict(self):
        entries = super().state_dict()
        weights = [weight for group in self.param_groups for weight in group["params"]]
        return entries | {
            "state": {number: {"momentum": self._mirrors[id(weights[number])]} for number in entries["state"]}
        }

    def load_state_dict(self, entries):
        super().load_state_dict(entries)
        self._swap_out()

    def _swap_out(self):
        self._mirrors = {id(weight): state["momentum"].clone() for weight, state in self.state.items()}
        for weight, state in self.state.items():
            state["momentum"] = torch.empty(weight.shape)
            state["momentum"].untyped_storage().resize_(0)


class Chain:
    """Steps several optimizers, twice at every other call. It derives from nothing."""

    def __init__(self, optimizers):
        self.optimizers, self.count = list(optimizers), 0

    @property
    def param_groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, closure=None):
        self.count += 1
        for optimizer in self.optimizers * (1 + self.count % 2):
            optimizer.step()

    def state_dict(self):
        return {"count": self.count, "inner": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, entries):
        self.count = entries["count"]
        for optimizer, own in zip(self.optimizers, entries["inner"], strict=True):
            optimizer.load_state_dict(own)


class MixedPrecision:
    """Trains fp32 masters, which only its own two lists link to the weights."""

    def __init__(self, weights, make):
        self.weights = list(weights)
        self.wide = [nn.Parameter(weight.detach().float()) for weight in self.weights]
        self.optimizer = make(self.wide)

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        for weight, master in zip(self.weights, self.wide, strict=True):
            master.grad = weight.grad.float()
        self.optimizer.step()
        for weight, master in zip(self.weights, self.wide, strict=True):
            weight.copy_(master)

    def state_dict(self):
        return {"optimizer": self.optimizer.state_dict(), "masters": [master.detach() for master in self.wide]}

    def load_state_dict(self, entries):
        self.optimizer.load_state_dict(entries["optimizer"])
        for master, values in zip(self.wide, entries["masters"], strict=True):
            master.detach().copy_(values)


class Lookahead:
    """Every third step, pulls the weights halfway back to its slow copies."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.slow = {weight: weight.detach().clone() for group in optimizer.param_groups for weight in group["params"]}

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        self.optimizer.step()
        self.count += 1
        for weight, slow in self.slow.items() if self.count % 3 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))

    def state_dict(self):
        return self.optimizer.state_dict() | {"count": self.count, "slow": list(self.slow.values())}

    def load_state_dict(self, entries):
        self.optimizer.load_state_dict({key: entries[key] for key in ("state", "param_groups")})
        self.count = entries["count"]
        for slow, values in zip(self.slow.values(), entries["slow"], strict=True):
            slow.copy_(values)


def with_hooks(optimizer):
    """Give an optimizer a count that shrinks the gradients, and that only its hooks save."""

    def shrink(optimizer, *_):
        optimizer.count += 1
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            weight.grad = weight.grad / optimizer.count

    optimizer.count = 0
    optimizer.register_step_pre_hook(shrink)
    optimizer.register_state_dict_post_hook(lambda self, entries: entries | {"count": self.count})
    optimizer.register_load_state_dict_pre_hook(lambda self, entries: setattr(self, "count", entries["count"]))
    return optimizer
