"""Loading: choose a step, check that it fits, and fill the tensors."""
