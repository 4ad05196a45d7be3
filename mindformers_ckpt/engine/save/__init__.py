"""Saving: the ranks agree, copy their tensors, write them, and commit."""
