"""MindFormers' function names, as thin calls into the same engine."""
