"""Opening a path as the tensors that a model should get from it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.convert.adapters.live import LORA_KEY, check_same_scale
from mindformers_ckpt.convert.adapters.peft_folder import PeftAdapter
from mindformers_ckpt.convert.folders.unwrapping import refuse_adapter_beside
from mindformers_ckpt.convert.importing import FromHuggingFace, PackingOf
from mindformers_ckpt.convert.moving_average import with_weights_from
from mindformers_ckpt.convert.naming.record import noted_record, stored_record
from mindformers_ckpt.convert.naming.renaming import as_model_names_it
from mindformers_ckpt.convert.recorded import (
    ROTARY_KEY,
    laid_over,
    lora_config_of,
    recorded_names,
    recorded_rules,
    ties_of,
)
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.convert.wrappers import ModelNames
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.load.pytorch_job import describe_job
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import CheckpointError, DivergedError, InvalidArgumentError, MismatchError
from mindformers_ckpt.formats.aliased import unaliased
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.pytorch.job import Job
from mindformers_ckpt.formats.pytorch.reader import PyTorchCheckpoint
from mindformers_ckpt.formats.pytorch.trainer import with_trainer_state
from mindformers_ckpt.formats.source import FileSource, Source
from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.root import opening
from mindformers_ckpt.root.bases import locate_base
from mindformers_ckpt.store.location import Location


def open_source(
    path: Location | FileSource,
    base: Location | None = None,
    *,
    check_base: bool = True,
    rules: Conversion | None = None,
    packing_of: PackingOf | None = None,
    model: ModelNames | None = None,
    job: Job | None = None,
    lora_config: Mapping[str, Any] | None = None,
) -> Source:
    """A root or a step. A trainable-only step comes on top of its base, found at `base` if it has moved.

    `check_base` turns on the checks that read whole tensors, which one rank makes for the job: that a base with no
    checksums is the recorded one, and that the tensors which a Hugging Face folder repeats are equal.
    A Hugging Face folder, as the step or as its base, is converted to the names of `model`, by a table or by `rules`.
    A PEFT adapter's folder comes on top of the folder `base`. In one of PyTorch's, `job` picks out the model.
    `lora_config` is the model's own. A `path` that the caller has opened may be passed as that.
    """

    def converted(step: Source, rules: Conversion | None, model: ModelNames | None, under: Location | None) -> Source:
        if not isinstance(step, HuggingFaceFolder):
            return step
        base_init = lora_config.get("init_lora_weights") if lora_config and under is None else None
        adapter = PeftAdapter(step, model, base_init) if step.is_adapter else None
        if adapter and under is None:
            adapter.refuse_without_base(model)
            return adapter
        folder = _base_of_adapter(under) if adapter and under else step
        refuse_adapter_beside(folder)
        view = FromHuggingFace(folder, checked_conversion(rules), packing_of, model, adapter)
        if check_base:
            view.check_duplicates()
        return view

    step = path if isinstance(path, FileSource) else _open_healthy(path)
    source = step.fitted_to(job) if job and isinstance(step, PyTorchCheckpoint) else converted(step, rules, model, base)
    if not isinstance(source, NativeCheckpoint) or (record := source.manifest.summary.progress.base) is None:
        return as_model_names_it(source, model, ties_of(source)) if model else source
    base = locate_base(source.location.parent, record, base)
    rules, earlier = laid_over(recorded_rules(source), rules), recorded_names(source)
    # The base is converted as it was when the step was compared with it: by the step's record, not the model's.
    saved = None if earlier else stored_record(source)
    if model:
        model = dataclasses.replace(model, earlier=earlier, record=saved)
    else:
        model = ModelNames(saved.by_name, record=saved) if saved else names_of(source, earlier)
    try:
        below = converted(stored := _open_healthy(base), rules, model, None)
        is_reordered = isinstance(below, FromHuggingFace) and below.pairs_rotary_rows
        if is_reordered and ROTARY_KEY not in source.manifest.files.extra:
            # Release 0.2.0 took the rows as they are stored, so those are what its steps were trained on.
            below = converted(stored, laid_over(rules, Conversion(config={"rope_interleave": True})), model, None)
        is_same = not check_base or below.weights_digest() == record.digest
    except CheckpointError as error:
        raise MismatchError(
            f"{source.path} holds only trainable weights, and its base cannot be read: {error}. If the base has "
            "moved, pass `base`.",
            file=source.path,
        ) from error
    if not is_same:
        raise MismatchError(
            f"{source.path} was trained on other base weights than those in {below.path}", file=source.path
        )
    below = as_model_names_it(below, model, ties_of(below))
    return LayeredSource(source, below, ties_of(below))


def open_for_job(
    path: Location,
    base: Location | None,
    options: LoadOptions,
    job: JobLayout,
    state: LocalState,
    *,
    check_base: bool,
    extra: Mapping[str, Any] | None = None,
    lora_config: Mapping[str, Any] | None = None,
) -> Source:
    """Open `path` for a load into `job`, of which this rank holds `state`. Every rank gets the same view."""
    packings = {tensor.name: tensor.packing for tensor in job.tensors}
    weights = dict.fromkeys(tensor.name for tensor in job.tensors if tensor.role == MODEL)
    step = _open_healthy(path)
    needs_record = isinstance(step, HuggingFaceFolder) or any("lora_" in name for name in weights)
    record = noted_record(state.model_notes()) if needs_record else None
    adapters = record.selected_adapters(options.selects) if record and len(record.adapters) > 1 else {}
    if options.rename or (record and record.by_name.keys() != weights.keys()):
        record = None  # each stage of a pipeline knows only its own names
    model = ModelNames(weights, options.renamed, selects=options.selects, strict=options.strict, record=record)
    described = describe_job(job, model, state, options, extra)
    source = open_source(
        step,
        base,
        check_base=check_base,
        rules=options.rules,
        packing_of=lambda stored: packings.get(options.renamed(stored)),
        model=model,
        job=described,
        lora_config=lora_config,
    )
    source = with_trainer_state(source, described)
    # With one adapter, the loader compares `lora_config`. That holds only the options on which all adapters agree.
    if adapters and not options.excludes(f"extra.{LORA_KEY}"):
        saved = stored_record(source)
        for name, config in adapters.items():
            check_same_scale(source.path, saved.adapters.get(name, {}) if saved else lora_config_of(source), config)
    return source if options.weights is None else with_weights_from(source, options.weights)


def names_of(step: Source, earlier: Mapping[str, str]) -> ModelNames:
    """What a step shows of its model, where there is no model at hand."""
    weights = (name for name, info in step.tensors.items() if info.role == MODEL)
    return ModelNames(dict.fromkeys([*weights, *earlier]), earlier=earlier, is_at_hand=False)


def native_part(source: Source) -> NativeCheckpoint | None:
    top = unaliased(source)
    top = top.adapter if isinstance(top, LayeredSource) else top
    return top if isinstance(top, NativeCheckpoint) else None


def _open_healthy(folder: Location) -> FileSource:
    step = opening.open_step(folder)
    if step.divergence and step.location != folder:
        raise DivergedError(f"{folder} has no healthy step: in {step.location.name}, {step.divergence}", file=folder)
    return step


def _base_of_adapter(path: Location) -> HuggingFaceFolder:
    base = opening.open_step(path)
    if not isinstance(base, HuggingFaceFolder) or base.is_adapter:
        raise InvalidArgumentError(f"the base of a PEFT adapter has to be a Hugging Face model, and {path} is not")
    return base
