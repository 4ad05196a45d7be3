"""Arithmetic for torch_npu on the stand-in, done on the CPU. Importing this module installs it.

Allocation, views, copies, `cat`, int32 sums, formats, pinning, streams, events and collectives stay torch_npu's own.
"""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

_COMPUTED = """
    abs add addcdiv addcmul addmm all any arange bernoulli bitwise_and bitwise_not bitwise_or bmm clamp div embedding
    embedding_dense_backward eq equal exp fill flip full ge gelu gelu_backward gt isfinite le lerp linalg_vector_norm lt
    max maximum mean min mm mse_loss mse_loss_backward mul native_dropout native_dropout_backward native_layer_norm
    native_layer_norm_backward ne neg normal ones ones_like pow random reciprocal relu rsqrt sqrt sub tanh tanh_backward
    threshold_backward uniform zero zeros zeros_like native_batch_norm native_batch_norm_backward constant_pad_nd
    _fused_adam _fused_adamw _foreach_add _foreach_addcdiv _foreach_addcmul _foreach_div _foreach_lerp _foreach_mul
    _foreach_sqrt _foreach_zero
"""
_library = torch.library.Library("aten", "IMPL")


class _Call:
    """One call of an operator, with host copies in place of its tensors."""

    def __init__(self):
        self._copies = {}  # by the id of each tensor on the card
        self._originals = {}  # by the id of each copy that has been written back
        self.card = None

    def to_host(self, value):
        if isinstance(value, torch.device) and value.type == "npu":
            self.card = value
            return torch.device("cpu")
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            self.card = value.device
            if id(value) not in self._copies:
                self._copies[id(value)] = value.cpu()
            return self._copies[id(value)]
        return None if isinstance(value, torch.Generator) else value

    def write_back(self, tensor):
        if (copy := self._copies.get(id(tensor))) is not None:
            self._originals[id(copy)] = (tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(
                copy
            )

    def to_card(self, value):
        if id(value) in self._originals:
            return self._originals[id(value)]
        return value.to(self.card) if isinstance(value, torch.Tensor) else value


def _draw(operator, card, generator, args, kwargs):
    """Random numbers follow from the state of the card's generator, and move it on."""
    number = torch.npu.current_device() if card.index is None else card.index
    generator = generator or torch.npu.default_generators[number]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
        return operator(*args, **kwargs)


def _on_cpu(operator):
    formals = operator._schema.arguments
    written = [one.name for one in formals if one.alias_info and one.alias_info.is_write]

    def kernel(*args, **kwargs):
        call, given = _Call(), dict(zip((one.name for one in formals), args, strict=False)) | kwargs
        args, kwargs = tree_map(call.to_host, (args, kwargs))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            result = _draw(operator, call.card, given.get("generator"), args, kwargs)
        else:
            result = operator(*args, **kwargs)
        for tensor in tree_leaves([given.get(name) for name in written]):
            call.write_back(tensor)
        return tree_map(call.to_card, result)

    return kernel


def _on_cpu_unless_int32(operator):
    own, other = torch.library.get_kernel(operator, "PrivateUse1"), _on_cpu(operator)

    def kernel(keys, tensor, *args, **kwargs):
        if tensor.dtype == torch.int32:
            return own.call_boxed(keys, tensor, *args, **kwargs)
        return other(tensor, *args, **kwargs)

    return kernel


def _install():
    computed = set(_COMPUTED.split())
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        space, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if space == "aten" and name.removesuffix("_") in computed:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            _library.impl(operator, _on_cpu(operator), "PrivateUse1")
    sums = torch.ops.aten.sum
    _library.impl(sums.default, _on_cpu(sums.default), "PrivateUse1")
    _library.impl(sums.dim_IntList, _on_cpu_unless_int32(sums.dim_IntList), "PrivateUse1", with_keyset=True)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that each kernel replaces another
    _install()
