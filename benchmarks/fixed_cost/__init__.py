"""The work for each tensor: saves and resumes of models whose tensors are too small for their bytes to matter."""
