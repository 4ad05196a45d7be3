"""Copying tensors that are in host memory, whichever framework owns them."""
