"""MindSpore's cells, tensors, optimizers and collectives."""
