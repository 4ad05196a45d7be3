"""Saving and loading across ranks, over small interfaces for collectives and for tensors."""
