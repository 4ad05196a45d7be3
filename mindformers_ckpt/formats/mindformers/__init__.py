"""MindFormers' format, which we read, and which our own steps are also valid in."""
