"""Where a root's bytes live. Only this folder knows paths, error numbers and file descriptors."""
