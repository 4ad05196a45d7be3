"""The commands that write a new folder."""

from collections.abc import Callable
from typing import Annotated

from typer import Argument, Option

from mindformers_ckpt.cli import options as o
from mindformers_ckpt.cli.local_command import local
from mindformers_ckpt.cli.options import ExitCode
from mindformers_ckpt.cli.terminal import print_json, progress_bar, say
from mindformers_ckpt.config.wording import COMMAND_NAMES, reworded

Adapter = Annotated[str | None, Option(metavar="NAME", help="Take this PEFT adapter, not the active ones.")]
Weights = Annotated[str | None, Option(metavar="KEY", help="Take the copy of the weights in extra[KEY], such as ema.")]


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
    differing_copies: o.DifferingCopies = "refuse",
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
            differing_copies=differing_copies,
            with_base=with_base if base is None else base,
            rules=o.read_rules(rules),
            dry_run=dry_run,
            progress=progress,
        )
    done.problems[:] = [reworded(problem, COMMAND_NAMES) for problem in done.problems]
    (print_json if as_json else show_resharding)(done)
    return ExitCode.NO if done.problems else ExitCode.OK


def import_hf(
    hf_dir: Annotated[str, Argument(metavar="HF_DIR", help="A Hugging Face model, or a PEFT adapter.")],
    out: o.Out,
    layout: o.LayoutFile = None,
    pp: o.Pp = None,
    tp: o.Tp = None,
    fsdp: o.Fsdp = None,
    ep: o.Ep = None,
    interleave: o.Interleave = None,
    dtype: o.Dtype = None,
    base: Annotated[str | None, Option(metavar="HF_DIR", help="The model to merge a PEFT adapter into.")] = None,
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
        done = offline.import_hf(
            hf_dir, out, base=base, rules=o.read_rules(rules), layout=target, dtype=dtype, progress=progress
        )
    (print_json if as_json else show_resharding)(done)
    return ExitCode.OK


def export_hf(
    checkpoint: o.Checkpoint,
    out: o.Out,
    config_from: Annotated[str, Option(metavar="HF_DIR", help="The folder with the model's config and tokenizer.")],
    dtype: o.Dtype = None,
    max_shard_size: Annotated[str, Option(metavar="SIZE", help="The most tensor data in one file.")] = "5GB",
    merge_lora: Annotated[bool, Option("--merge-lora", help="Add the LoRA adapters into their weights.")] = False,
    lora_alpha: o.LoraAlpha = None,
    adapter: Adapter = None,
    weights: Weights = None,
    differing_copies: o.DifferingCopies = "refuse",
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
            adapter=adapter,
            weights=weights,
            differing_copies=differing_copies,
            base=base,
            rules=o.read_rules(rules),
            progress=progress,
        )
    return _report(folder, as_json)


def export_adapter(
    checkpoint: o.Checkpoint,
    out: o.Out,
    config_from: Annotated[str, Option(metavar="HF_DIR", help="The model that the adapter is for.")],
    lora_alpha: o.LoraAlpha = None,
    dtype: o.Dtype = None,
    adapter: Adapter = None,
    weights: Weights = None,
    differing_copies: o.DifferingCopies = "refuse",
    base: o.Base = None,
    rules: o.Rules = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Write a checkpoint's LoRA adapters as a PEFT folder.

    \b
    Example:
      mfckpt export-adapter out/ckpt adapter --config-from Qwen3-8B
    """
    from mindformers_ckpt import offline

    with progress_bar("Writing") as progress:
        folder = offline.export_adapter(
            checkpoint,
            out,
            config_from=config_from,
            lora_alpha=lora_alpha,
            dtype=dtype,
            adapter=adapter,
            weights=weights,
            differing_copies=differing_copies,
            base=base,
            rules=o.read_rules(rules),
            progress=progress,
        )
    return _report(folder, as_json)


def _report(folder: object, as_json: bool) -> ExitCode:
    if as_json:
        print_json({"out": folder})
    else:
        say(("Wrote ", "green"), str(folder))
    return ExitCode.OK


COMMANDS: dict[str, Callable[..., ExitCode]] = {
    "reshard": reshard,
    "import-hf": import_hf,
    "export-hf": export_hf,
    "export-adapter": export_adapter,
    "local": local,
}
