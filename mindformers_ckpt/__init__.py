"""Checkpoints for pipeline-parallel training in MindSpore."""
