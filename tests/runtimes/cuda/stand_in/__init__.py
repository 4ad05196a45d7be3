"""A stand-in for CUDA's runtime, its driver and NCCL, over which PyTorch's real CUDA build runs with no card."""
