"""Checkpoints for pipeline-parallel training. `Checkpointer` is the place to start.

`__init__.pyi` lists the public names. Each is imported on first use, so that `mfckpt` starts quickly.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
