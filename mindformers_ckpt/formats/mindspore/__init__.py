"""Reading the files that MindSpore itself writes, without importing it."""
