"""Reading, verifying, comparing and rewriting checkpoints with no model. Never imports MindSpore."""
