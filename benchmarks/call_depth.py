"""Prints how many of the library's frames a save and a resume put on the training thread's stack."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import numpy as np

import mindformers_ckpt
from mindformers_ckpt import Checkpointer

_SOURCE = str(Path(mindformers_ckpt.__file__).parent)
_LANDMARKS = {("state_builder.py", "state"): "the model", ("source.py", "fill"): "Source.fill"}


def depths_of(call: Callable[[], object]) -> dict[str, int]:
    """Return the depth at which a call first reaches each landmark, and its greatest."""
    depths = {"its deepest frame": 0}

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event != "call" or not frame.f_code.co_filename.startswith(_SOURCE):
            return
        names, above = [], frame
        while above:
            if above.f_code.co_filename.startswith(_SOURCE):
                names.append(above.f_code.co_name)
            above = above.f_back
        if "<module>" not in names:  # an import is no part of the call
            depths["its deepest frame"] = max(depths["its deepest frame"], len(names))
        if landmark := _LANDMARKS.get((Path(frame.f_code.co_filename).name, frame.f_code.co_name)):
            depths.setdefault(landmark, len(names))

    sys.setprofile(on_event)
    try:
        call()
    finally:
        sys.setprofile(None)
    return depths


def main() -> None:
    weights, moments = {"w": np.ones(64, np.float32)}, {"adam_m.w": np.ones(64, np.float32)}
    with tempfile.TemporaryDirectory() as top:
        with Checkpointer(f"{top}/run") as ckpt:
            print("save:", depths_of(lambda: ckpt.save(1, weights, moments).wait()))
        with Checkpointer(f"{top}/tiered", local=f"{top}/local") as ckpt:
            print("save with local:", depths_of(lambda: ckpt.save(1, weights, moments).wait()))
        with Checkpointer(f"{top}/run") as ckpt:
            print("resume:", depths_of(lambda: ckpt.resume(weights, moments)))


if __name__ == "__main__":
    main()
