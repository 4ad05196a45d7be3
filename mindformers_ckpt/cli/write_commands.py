"""The commands that write a new folder, or change a root."""

from collections.abc import Callable
from typing import Annotated

from typer import Argument, Option

from mindformers_ckpt.cli import options as o
from mindformers_ckpt.cli.local_command import local
from mindformers_ckpt.cli.options import ExitCode
from mindformers_ckpt.cli.terminal import print_json, progress_bar, say
from mindformers_ckpt.config.wording import COMMAND_NAMES, reworded
from mindformers_ckpt.errors import InvalidArgumentError


def reshard(
    checkpoint: o.Checkpoint,
    out: Annotated[str | None, Argument(metavar="OUT", help="A folder that is new or empty.")] = None,
    layout: o.LayoutFile = None,
    pp: o.Pp = None,
    tp: o.Tp = None,
    fsdp: o.Fsdp = None,
    ep: o.Ep = None,
    interleave: o.Interleave = None,
    dry_run: Annotated[bool, Option("--dry-run", "-n", help="Only say whether it fits the layout.")] = False,
    weights_only: o.WeightsOnly = False,
    dtype: o.Dtype = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rename: o.Renames = None,
    with_base: o.WithBase = False,
    base: o.Base = None,
    rules: o.Rules = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Rewrite for another layout, or as whole tensors.

    With no layout, merges to whole tensors. A dry run exits with 1 if the checkpoint does not fit.

    \b
    Examples:
      mfckpt reshard out/ckpt --pp 4 --tp 2 --fsdp 8 --dry-run
      mfckpt reshard out/ckpt merged --weights-only --dtype bf16
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.contents import show_resharding

    with progress_bar("Writing") as progress:
        done = offline.reshard(
            checkpoint,
            out,
            layout=o.read_layout(layout, pp=pp, tp=tp, fsdp=fsdp, ep=ep, interleave=interleave),
            weights_only=weights_only,
            dtype=dtype,
            include=include or None,
            exclude=exclude or (),
            rename=o.read_renames(rename),
            with_base=with_base if base is None else base,
            rules=o.read_rules(rules),
            dry_run=dry_run,
            progress=progress,
        )
    done.problems[:] = [reworded(problem, COMMAND_NAMES) for problem in done.problems]
    (print_json if as_json else show_resharding)(done)
    return ExitCode.NO if done.problems else ExitCode.OK


def import_hf(
    hf_dir: Annotated[str, Argument(metavar="HF_DIR", help="With config.json and safetensors files.")],
    out: o.Out,
    layout: o.LayoutFile = None,
    pp: o.Pp = None,
    tp: o.Tp = None,
    fsdp: o.Fsdp = None,
    ep: o.Ep = None,
    interleave: o.Interleave = None,
    dtype: o.Dtype = None,
    rules: o.Rules = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Convert a Hugging Face folder to a checkpoint.

    \b
    Example:
      mfckpt import-hf Qwen3-8B qwen3-ckpt --pp 4 --tp 2
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.contents import show_resharding

    target = o.read_layout(layout, pp=pp, tp=tp, fsdp=fsdp, ep=ep, interleave=interleave)
    with progress_bar("Writing") as progress:
        done = offline.import_hf(hf_dir, out, rules=o.read_rules(rules), layout=target, dtype=dtype, progress=progress)
    (print_json if as_json else show_resharding)(done)
    return ExitCode.OK


def export_hf(
    checkpoint: o.Checkpoint,
    out: o.Out,
    config_from: Annotated[str, Option(metavar="HF_DIR", help="The model's config.json and tokenizer.")],
    dtype: o.Dtype = None,
    max_shard_size: Annotated[str, Option(metavar="SIZE", help="Of each weights file.")] = "5GB",
    merge_lora: Annotated[bool, Option("--merge-lora", help="Add the LoRA adapters into their weights.")] = False,
    lora_alpha: Annotated[float | None, Option(metavar="X", help="If the checkpoint does not record it.")] = None,
    base: o.Base = None,
    rules: o.Rules = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Convert a checkpoint to a Hugging Face folder.

    \b
    Example:
      mfckpt export-hf out/ckpt tuned --config-from Qwen3-8B
    """
    from mindformers_ckpt import offline

    with progress_bar("Writing") as progress:
        folder = offline.export_hf(
            checkpoint,
            out,
            config_from=config_from,
            dtype=dtype,
            max_shard_bytes=o.read_size(max_shard_size),
            merge_lora=merge_lora,
            lora_alpha=lora_alpha,
            base=base,
            rules=o.read_rules(rules),
            progress=progress,
        )
    if as_json:
        print_json({"out": folder})
    else:
        say(("Wrote ", "green"), str(folder))
    return ExitCode.OK


def prune(
    root: o.Root,
    keep_last: Annotated[int | None, Option(metavar="N", help="Keep the newest N steps.")] = None,
    keep_every: Annotated[int | None, Option(metavar="N", help="Keep the multiples of N.")] = None,
    keep_step: Annotated[list[int] | None, Option(metavar="STEP", help="Keep this step. Repeatable.")] = None,
    keep_lowest: Annotated[
        list[str] | None, Option(metavar="METRIC[=N]", help="Keep the N steps where it is lowest.")
    ] = None,
    keep_highest: Annotated[
        list[str] | None, Option(metavar="METRIC[=N]", help="Likewise, where it is highest.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Delete. Without it, only the plan is shown.")] = False,
    as_json: o.Json = False,
) -> ExitCode:
    """Remove old steps and the leftovers of failed saves.

    A step stays if any option keeps it. So do pinned steps, bases, other runs' steps and the newest intact one,
    which is verified first. With no --keep option only leftovers go.

    \b
    Example:
      mfckpt prune out/ckpt --keep-last 3 --keep-lowest loss --yes
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.findings import show_pruning
    from mindformers_ckpt.root.retention import KeepBest, KeepEvery, KeepPolicy, KeepSteps

    keep: list[KeepPolicy] = [KeepBest(*_metric_and_count(words), "min") for words in keep_lowest or ()]
    keep += [KeepBest(*_metric_and_count(words), "max") for words in keep_highest or ()]
    keep += [] if keep_every is None else [KeepEvery(keep_every)]
    keep += [KeepSteps(keep_step)] if keep_step else []
    with progress_bar("Verifying") as progress:
        done = offline.prune(root, keep_last=keep_last, keep=keep, delete=yes, progress=progress)
    (print_json if as_json else show_pruning)(done)
    return ExitCode.FAILED if done.stuck else ExitCode.OK


def rollback(
    root: Annotated[str, Argument(metavar="ROOT", help="A root, or the folder of the step to go back to.")],
    step: Annotated[int | None, Argument(metavar="STEP", help="By default, the one that a resume would take.")] = None,
    quick: o.Quick = False,
    as_json: o.Json = False,
) -> ExitCode:
    """Point "latest" at an intact step, or mend the tracker.

    The step is verified first, and no step is removed.

    \b
    Example:
      mfckpt rollback out/ckpt 2000
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.findings import show_rollback

    with progress_bar("Verifying") as progress:
        done = offline.rollback(root, step, quick=quick, progress=progress)
    (print_json if as_json else show_rollback)(done)
    return ExitCode.OK


def _metric_and_count(words: str) -> tuple[str, int]:
    metric, equals, count = words.rpartition("=")
    try:
        return (metric, int(count)) if equals else (words, 1)
    except ValueError:
        raise InvalidArgumentError(f"expected a metric and a count, such as loss=2, not {words!r}") from None


COMMANDS: dict[str, Callable[..., ExitCode]] = {
    "reshard": reshard,
    "import-hf": import_hf,
    "export-hf": export_hf,
    "prune": prune,
    "rollback": rollback,
    "local": local,
}
