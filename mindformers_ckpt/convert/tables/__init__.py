"""Rules spelled out for one model: which rows of which Hugging Face tensors make each of its tensors."""
