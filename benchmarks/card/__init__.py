"""The case on a CUDA card: a real training loop in PyTorch, our saves, the peers' and the machine's limits."""
