"""What a Hugging Face folder holds: its weights as plain floats, its spare tensors, and the model it describes."""
