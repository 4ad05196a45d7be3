"""MindSpore's `Device` for the selftest."""

import os
from typing import Any

import mindspore as ms
from mindspore import communication
from mindspore.common import np_dtype

from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.runtimes.host import cann
from mindformers_ckpt.runtimes.mindspore import pinned_memory


class Device:
    def __init__(self) -> None:
        self.is_card = pinned_memory.has_accelerator()
        if os.environ.get("MS_WORKER_NUM", "1") != "1":
            communication.init(None if self.is_card else "mccl")
        self.title = f"MindSpore {ms.__version__} on {ms.get_current_device().device_target}"

    def upload(self, name: str, values: Array) -> Any:
        values = values.view(np_dtype.bfloat16) if values.dtype == "bfloat16" else values
        parameter = ms.Parameter(ms.Tensor(values), name)
        parameter.reshape(-1).data_ptr()  # the first operator moves a parameter to the device
        return parameter

    def download(self, tensor: Any) -> Array:
        return as_bytes(tensor.asnumpy())

    def is_pinned(self, buffer: Array) -> bool:
        return cann.is_pinned(buffer)
