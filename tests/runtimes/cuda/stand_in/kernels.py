"""The arithmetic of the stand-in cards.

Each operator first runs its real CUDA code, which checks, allocates, copies and launches. A launch does nothing. So if
there was one, the CPU's operator then works out the values, on aliases of the card's bytes.
"""

import ctypes
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# These launch no kernel, and are left alone.
_WITHOUT_KERNELS = {"empty", "empty_strided", "set_", "resize_", "record_stream", "_local_scalar_dense", "is_set_to"}
# These mix kernels with copies, so each operator within them is worked out by itself.
_MIXED = {"copy_", "_foreach_copy_"}
# These call cuBLAS, or size their result by what a kernel wrote. Their real code does not run.
_ONLY_ON_CPU = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "nonzero", "masked_select"}
_ONLY_ON_CPU |= {"embedding_dense_backward"}
# The CPU's forms of these take a number where their schemas say a tensor.
_TAKING_NUMBERS = {"add", "sub", "mul", "div"}
_CYCLES_PER_SECOND = 2e9


class Span(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("size", ctypes.c_size_t), ("is_written", ctypes.c_bool))


_card = ctypes.CDLL(None)
_card.stand_in_start_kernel.argtypes = ctypes.c_void_p, ctypes.POINTER(Span), ctypes.c_size_t, ctypes.c_char_p
_card.stand_in_sleep.argtypes = ctypes.c_void_p, ctypes.c_double
_card.stand_in_on_host.argtypes, _card.stand_in_on_host.restype = [ctypes.c_void_p], ctypes.c_void_p
_card.stand_in_exchange_launches.argtypes, _card.stand_in_exchange_launches.restype = [ctypes.c_long], ctypes.c_long

_thread = threading.local()
_drawing = threading.Lock()


def install():
    """Return the registrations, which last for as long as the caller keeps them."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding a kernel
        for qualified in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]:
            namespace, _, rest = qualified.partition("::")
            name, _, overload = rest.partition(".")
            if namespace == "aten" and name not in _WITHOUT_KERNELS:
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not operator.is_view:
                    library.impl(operator, _kernel_of(operator), "CUDA", with_keyset=True)
    warnings.filterwarnings("ignore", "Can't initialize NVML")
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = _sleep
    return library


def _sleep(cycles):
    _card.stand_in_sleep(torch.cuda.current_stream().cuda_stream, cycles / _CYCLES_PER_SECOND)


def _kernel_of(operator):
    real, name = torch.library.get_kernel(operator, "CUDA"), operator._opname

    def kernel(keys, *args, **kwargs):
        wrapped = _with_wrapped_numbers(operator, args)
        if getattr(_thread, "is_within_operator", False):
            return real.call_boxed(keys, *wrapped, **kwargs)
        inputs = _on_card((args, kwargs))
        seed = _seed(inputs, kwargs) if torch.Tag.nondeterministic_seeded in operator.tags else None
        outer_launches = _card.stand_in_exchange_launches(0)
        try:
            _thread.is_within_operator = name not in _MIXED
            result = None if name in _ONLY_ON_CPU else real.call_boxed(keys, *wrapped, **kwargs)
            _thread.is_within_operator = True
            if not (_card.stand_in_exchange_launches(0) or name in _ONLY_ON_CPU):
                return result
            with torch.cuda.device((inputs or _on_card(result))[0].device):
                return _work_out(
                    operator, args if name.rstrip("_") in _TAKING_NUMBERS else wrapped, kwargs, result, seed
                )
        finally:
            _thread.is_within_operator = False
            _card.stand_in_exchange_launches(outer_launches)

    return kernel


def _with_wrapped_numbers(operator, args):
    """Python is handed a number where C++ had a tensor that wraps one."""
    wrapped = list(args)
    for position, (formal, value) in enumerate(zip(operator._schema.arguments, args, strict=False)):
        if isinstance(value, int | float | complex) and formal.type.kind() == "TensorType":
            tensor = next((one for one in args if isinstance(one, torch.Tensor)), None)
            dtype = None if tensor is None else torch.result_type(tensor, value)
            wrapped[position] = torch.tensor(value, dtype=dtype, device="cpu")
    return wrapped


def _seed(inputs, kwargs):
    """Follows from the state of the card's generator, which the real code then moves on."""
    index = inputs[0].device.index if inputs else torch.cuda.current_device()
    generator = kwargs.get("generator") or torch.cuda.default_generators[index]
    return hash((generator.initial_seed(), generator.get_offset())) % 2**32


def _work_out(operator, args, kwargs, result, seed):
    """Fill `result`, or make it if the real code has not run."""
    formals = operator._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    written = [given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]
    _start_kernel(operator, given, (written, result))
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        values = _on_cpu(operator, args, kwargs, seed)
        if written and all(one.alias_info for one in operator._schema.returns):
            return written[0] if operator._opname in _ONLY_ON_CPU else result
        if operator._opname in _ONLY_ON_CPU:
            result = torch.empty_like(values, device="cuda")
            _start_kernel(operator, (), result)
        for target, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
            if isinstance(target, torch.Tensor) and value is not None and target.numel() == value.numel():
                _alias(target).copy_(value.reshape(target.shape))
    return result if _on_card(result) else values


def _on_cpu(operator, args, kwargs, seed):
    args, kwargs = tree_map_only(torch.Tensor, _alias, (args, kwargs))
    kwargs = {key: "cpu" if key == "device" else value for key, value in kwargs.items() if key != "generator"}
    if operator._opname.startswith("_fused_rms_norm"):  # which the CPU lacks
        return torch._decomp.decomposition_table[operator](*args, **kwargs)
    if seed is None:
        return operator(*args, **kwargs)
    with _drawing, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return operator(*args, **kwargs)


def _start_kernel(operator, read, written):
    spans = [
        Span(tensor.data_ptr(), _extent(tensor), is_written)
        for values, is_written in ((read, False), (written, True))
        for tensor in _on_card(values)
        if tensor.numel()
    ]
    stream = torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
    _card.stand_in_start_kernel(stream, (Span * len(spans))(*spans), len(spans), operator.name().encode())


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _on_card(values):
    return [one for one in tree_leaves(values) if isinstance(one, torch.Tensor) and one.is_cuda]


def _alias(tensor):
    """A CPU tensor over the same bytes."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage, alias = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype, device="cpu")
    address = _card.stand_in_on_host(storage.data_ptr())
    memory = torch._C._construct_storage_from_data_pointer(address, alias.device, storage.nbytes())
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
