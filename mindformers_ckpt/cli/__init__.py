"""The `mfckpt` command, thin over `offline`. Never imports MindSpore."""
