"""Translates the callback's options into what the engine needs in order to choose what a job starts from."""

from mindformers_ckpt.config.callback_options import CheckpointOptions
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.engine.startup import StartOptions
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.store.interface import Store


def start_options(
    options: CheckpointOptions, store: Store | None = None, rules: Conversion | None = None
) -> StartOptions:
    return StartOptions(
        root=options.save_path or None,
        load_path=options.load_path or None,
        base_path=options.base_load_path or None,
        storage_options=options.storage_options,
        store=store,
        saves=options.enable_save,
        auto_resume=options.auto_resume,
        overwrite=options.overwrite,
        weights_only=options.no_load_optim,
        trainable_only=options.save_trainable_only,
        adjustments={
            "strict": options.load_strict,
            "cast": options.load_cast,
            "exclude": options.load_exclude,
            "rename": options.load_rename or None,
        },
        for_every_load={
            "balanced": options.load_balanced,
            "differing_copies": options.differing_copies,
            "rules": rules,
            "threads": options.threads,
        },
    )


def check_start(options: CheckpointOptions) -> None:
    """Refuse at once what would go wrong only at a restart."""
    if not options.enable_save:
        return
    start = start_options(options)
    if start.loads_own_root and options.no_save_optim and not (options.no_load_optim and options.overwrite):
        raise InvalidArgumentError(
            "a load_path equal to save_path resumes the run, which needs the optimizer's state that no_save_optim "
            "leaves out; remove one of the two"
        )
    is_adjusted = options.load_exclude or options.load_rename or options.load_cast or not options.load_strict
    if is_adjusted and start.continues_own_run and not options.base_load_path:
        raise InvalidArgumentError(
            "load_exclude, load_rename, load_cast and load_strict=False would be applied again at each restart, as "
            "load_path is in save_path. Save to another folder, with auto_resume=True"
        )
