"""PyTorch's modules, tensors, optimizers and collectives."""
