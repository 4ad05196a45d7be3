"""A stand-in for Huawei's CANN runtime, over which MindSpore's real Ascend plugin and the real torch_npu run."""
