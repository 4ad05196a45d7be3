"""Saves and resumes inside torchtitan and Transformers' Trainer, beside their own checkpointers."""
