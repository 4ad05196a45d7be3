"""Where a root's bytes live. Every read and write of a checkpoint's files goes through a `Store`."""
