"""All that touches MindSpore: Cells, tensors and collectives."""
