"""The typed YAML schema. Never imports MindSpore."""
