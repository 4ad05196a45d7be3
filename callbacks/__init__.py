"""Trainer callbacks that walk every stage."""
