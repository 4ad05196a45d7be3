"""The job that every contender saves. On the CPU or the stand-in card it is good only for a rehearsal."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional

from tests.runtimes.cuda.stand_in.controls import IS_IN_USE as ON_STAND_IN

HAS_CARD = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CARD else "cpu"
HEAD_WIDTH = 64


def synchronize():
    if HAS_CARD:
        torch.cuda.synchronize()


def wait_for_training():
    if HAS_CARD:
        torch.cuda.current_stream().synchronize()


def raw_bytes(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden):
        parts = self.qkv(self.attention_norm(hidden)).chunk(3, dim=-1)
        heads = [part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.proj(attended.transpose(1, 2).flatten(2))
        return hidden + self.fc2(functional.gelu(self.fc1(self.mlp_norm(hidden))))


class Job:
    """`GB[:WIDTH]` is a transformer with float32 weights and Adam state. `small:COUNT` is that many 16 KB weights."""

    def __init__(self, workload):
        size, *rest = workload.split(":")
        torch.manual_seed(0)
        self.optimizer, self.batches = None, {}
        with torch.device(DEVICE):
            if size == "small":
                self.model = nn.ParameterList(torch.randn(64, 64) for _ in range(int(rest[0])))
            else:
                self._build_transformer(float(size), int(rest[0]) if rest else 2048)
        self.tensors = {name: weight.data for name, weight in self.model.named_parameters()}
        for name, weight in self.model.named_parameters() if self.optimizer else ():
            self.tensors |= {f"{key}.{name}": value for key, value in self.optimizer.state[weight].items()}
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())

    def _build_transformer(self, gigabytes, width):
        layers = max(1, round((gigabytes * 1e9 / 12 / width**2 - 16) / 12))
        self.model = nn.Sequential(nn.Embedding(16 * width, width), *(Layer(width) for _ in range(layers)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        # The card is the limit in a long step. In a short one it waits for Python to launch its kernels.
        shapes = (
            {"long": (32, 512), "short": (1, 512)}
            if HAS_CARD and not ON_STAND_IN
            else {"long": (2, 32), "short": (1, 8)}
        )
        self.batches = {kind: torch.randint(16 * width, shape) for kind, shape in shapes.items()}
        self.step("short")

    def step(self, kind, guard=nullcontext):
        """`guard` gives the context in which the weights may change."""
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_CARD):
            loss = self.model(self.batches[kind]).float().square().mean()
        loss.backward()
        with guard():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def fingerprint(self):
        sums = [raw_bytes(tensor).view(torch.int32).sum(dtype=torch.int64) for tensor in self.tensors.values()]
        return torch.stack(sums).tolist()

    def wipe(self):
        torch._foreach_zero_(list(self.tensors.values()))
