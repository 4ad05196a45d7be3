"""A stand-in for Huawei's CANN runtime, over which MindSpore's real Ascend plugin runs with no card."""
