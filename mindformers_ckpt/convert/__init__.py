"""Reversible name and layout rules between Hugging Face and MindFormers, with one table per model family."""
