"""Each way to call the library from PyTorch, beside what a user would otherwise use."""
