"""The names of a model that needs no table: each tensor's name in memory, its name in a folder, and its ties.

`record.py` is that knowledge as a step stores it, and `live.py` asks a `transformers` model for it. Where there is no
such model, as with a port or an older step, `fitting.py` infers it from the names on both sides.
"""
