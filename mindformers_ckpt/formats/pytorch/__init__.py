"""The checkpoints of PyTorch, of its trainers and of hyper-parallel, read with NumPy alone."""
