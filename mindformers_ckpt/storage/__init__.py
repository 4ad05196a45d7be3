"""Tensor files, the manifest, the readers of each format, commit and retention."""
