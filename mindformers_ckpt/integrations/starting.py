"""What the integrations share: checking their options, and choosing between our steps and the trainer's own."""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mindformers_ckpt import CheckpointError, InvalidArgumentError, locate, offline, open_checkpoint
from mindformers_ckpt.callbacks import CheckpointCallback

_STOCK_STEP = "stock_step"  # a metric: the trainer's own latest checkpoint at the time of a save


class Extra(ChainMap[str, Any]):
    """The trainer's state and the user's `extra` as one. A resumed number goes back to where it came from."""

    def __setitem__(self, key: str, value: Any) -> None:
        next((own for own in self.maps if key in own), self.maps[0])[key] = value


def check_options(options: Mapping[str, Any], reserved: tuple[str, ...]) -> None:
    """Raise at once for an option that would be refused later. The trainer has the `reserved` keys of `extra`."""
    CheckpointCallback(**{"save_path": ".", **options})
    if options.get("skipped_samples"):
        raise InvalidArgumentError(
            "skipped_samples would skip nothing here, since the trainer finds its own place in the data; replace "
            "those samples in the dataset instead, so that the others keep their order"
        )
    if taken := [key for key in options.get("extra") or () if key in reserved]:
        raise InvalidArgumentError(f"the trainer's own state has the key {taken[0]!r} of extra; choose another")


def step_folder(root: Any, step: int) -> str:
    return f"{str(root).rstrip('/')}/iteration_{step:08}"


def exists(path: Any, options: Mapping[str, Any]) -> bool:
    return locate(path, storage_options=options.get("storage_options"), store=options.get("store")).exists()


def carrying_on(options: Mapping[str, Any], stock_folder: str | None, stock_step: int) -> dict[str, Any]:
    """Return the options that resume a run, whose latest step from the trainer's own checkpointer is `stock_folder`.

    That step is loaded while there is none of ours, and also if the run has since gone back to that checkpointer.
    """
    root = locate(options["save_path"], storage_options=options.get("storage_options"), store=options.get("store"))
    may_resume = options.get("enable_save", True) or root.exists()
    if stock_folder is None:
        return {"auto_resume": may_resume}
    try:
        latest = open_checkpoint(root)
    except CheckpointError:  # there is none yet, or the resume is going to pass over it or explain
        latest = None
    if latest and latest.format == "mindformers_ckpt" and (latest.step or 0) < stock_step:
        with_state = open_checkpoint(root.locate(stock_folder)).has_optimizer  # an export at the end has none
        # A save that has been rolled back counts too: the rollback went back past the trainer's checkpoint.
        is_new = all(saved.metrics.get(_STOCK_STEP) != stock_step for saved in offline.list_steps(root).steps)
        if is_new and (with_state or options.get("no_save_optim")):
            return {"auto_resume": False, "load_path": stock_folder, "no_load_optim": False, "overwrite": True}
    return {"auto_resume": may_resume, "load_path": stock_folder, "no_load_optim": False}


def stock_metric(stock_step: int) -> dict[str, Any]:
    """Return what a save records, so that `carrying_on` never takes the checkpoint at `stock_step` for a new one."""
    return {_STOCK_STEP: stock_step} if stock_step > 0 else {}


def finds_optimizer(options: Mapping[str, Any]) -> bool:
    """Whether the step that a callback with these options is going to load has an optimizer's state."""
    reach = {"storage_options": options.get("storage_options"), "store": options.get("store")}
    with suppress(CheckpointError):  # there is none yet, or the resume is going to pass over it or explain
        if options.get("auto_resume"):
            latest = open_checkpoint(locate(options["save_path"], **reach))
            if latest.format == "mindformers_ckpt":
                return latest.has_optimizer
    with suppress(CheckpointError):
        if options.get("load_path"):
            return open_checkpoint(locate(options["load_path"], **reach)).has_optimizer
    return False
