"""Who holds which box of which global tensor. Pure: no files, no collectives, no MindSpore."""
