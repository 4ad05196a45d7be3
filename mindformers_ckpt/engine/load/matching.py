"""Deciding which stored tensor fills which of the job's, before any of them is touched.

This looks only at the merged layout and the checkpoint's index, so every rank gets the same answer.
"""

from collections.abc import Callable
from functools import cache, cached_property

from msgspec import Struct

from mindformers_ckpt.engine.load.copies import CopyChoice, Whose
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.load.suggestions import suggest_rename
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.extra_tensors import keys_by_tensor
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import DTYPES, is_lossless
from mindformers_ckpt.layout.merge import GlobalTensor, JobLayout
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER

_PROBLEMS_SHOWN = 6


class Match(Struct, frozen=True, gc=False):
    stored: str
    repack: bool = False  # go through the plain tensor, because fusing or padding differ
    whose: Whose = Whose.ANY

    @property
    def own_copy(self) -> bool:
        return self.whose is Whose.OWN


def match(
    job: JobLayout,
    source: Source,
    options: LoadOptions,
    state: LocalState,
    *,
    whole_model: bool,
    same_model: bool = False,
) -> tuple[dict[str, Match], LoadReport]:
    """With `whole_model`, stored tensors that no rank wants are an error.

    Unless the checkpoint is of the `same_model`, the job may have gained or lost a whole add-on, such as its adapters.
    """
    return _Matcher(job, source, options, state, same_model).match(whole_model)


def is_derived(name: str, state: LocalState, report: LoadReport) -> bool:
    """Whether this is a counter that a load can set without finding it stored under the same name."""
    return name == state.conventions.step_counter or bool(report.other_runtime and state.conventions.is_counter(name))


class _Matcher:
    def __init__(
        self, job: JobLayout, source: Source, options: LoadOptions, state: LocalState, same_model: bool
    ) -> None:
        self._job, self._source, self._options, self._same_model = job, source, options, same_model
        self._state, self._conventions = state, state.conventions
        self._job_names = {tensor.name for tensor in job.tensors}
        self._matches: dict[str, Match] = {}
        self._problems: list[tuple[str | None, str]] = []  # the tensor at fault, and what is wrong
        self._lacking: list[str] = []
        self._shows_unused = False
        self._report = LoadReport(
            source.path, source.step, source.step, source.consumed_samples, source.global_batch_size
        )
        self._report.skipped_samples = source.skipped_samples
        self._stored_names = self._rename()
        if source.runtime != state.runtime and (source.job or source.has_optimizer):
            self._report.other_runtime = source.runtime
            self._translate_moments()
        self._same_layouts = self._layout_comparison()
        self._copies = CopyChoice(job, source, options)
        self._report.first_copies = self._copies.replaced

    def match(self, whole_model: bool) -> tuple[dict[str, Match], LoadReport]:
        options, report = self._options, self._report
        wanted = self._job.tensors
        if options.weights_only or not options.selects_all:
            wanted = tuple(tensor for tensor in wanted if self._selects(tensor.name, tensor.role == OPTIMIZER))
        report.same_layout = self._source.job is not None and self._source.job.world_size == self._job.world_size
        absent = []
        wants_optimizer = any(t.role == OPTIMIZER and not self._conventions.is_bookkeeping(t.name) for t in wanted)
        has_others = not self._job_names.issuperset(self._stored_names)
        if wants_optimizer and has_others:
            self._prefer_masters(wanted)
        if self._is_as_saved():
            self._matches = {tensor.name: Match(tensor.name) for tensor in wanted}
        for tensor in () if self._matches else wanted:
            if (stored := self._stored_names.get(tensor.name)) is None:
                absent.append(tensor)
            else:
                self._pair(tensor, stored)
        report.loaded = list(self._matches)
        if len(self._matches) < len(self._job.tensors):
            self._refresh_masters()
        self._note_missing([tensor for tensor in absent if tensor.name not in self._matches])
        if has_others:
            self._note_unexpected(wants_optimizer, whole_model)
        if not self._problems and not self._matches:
            self._lacking = [tensor.name for tensor in wanted]
            asked = f", which are {some_of(self._lacking)}" * bool(wanted)
            self._problems.append((None, f"none of its tensors is among those asked for{asked}"))
        if self._problems:
            more = len(self._problems) - _PROBLEMS_SHOWN
            lines = [text for _, text in self._problems[:_PROBLEMS_SHOWN]] + [f"and {more} more"] * (more > 0)
            message = f"{self._source.path} does not fit, and nothing was loaded: " + "; ".join(lines + self._hints())
            raise MismatchError(message, file=self._source.path, tensor=self._problems[0][0])
        return self._matches, report

    def _is_as_saved(self) -> bool:
        """Whether the step shows just the job's own tensors and layouts, as in most resumes. Each then fits."""
        job, source = self._job, self._source
        if source.job is None or source.differing or source.copy_holders or self._options.rename is not None:
            return False
        is_same_job = source.job.layouts == job.layouts and source.job.tensors == job.tensors
        return is_same_job and isinstance(source, NativeCheckpoint)

    def _hints(self) -> list[str]:
        """The stored names that might be the lacking ones, and the rename that would make them so."""
        unused = [name for name in self._stored_names if name not in self._job_names]
        if not unused or (self._matches and not self._lacking):
            return []
        hints = [] if self._shows_unused else [f"it has {some_of(unused)}"]
        stored = {name: (info.role, info.plain_shape) for name, info in self._source.tensors.items()}
        job = {t.name: (t.role, t.plain_shape) for t in self._job.tensors}
        advice = suggest_rename(stored, job, self._lacking, self._options.rename)
        return [*hints, advice] if advice else hints

    def _refuse(self, name: str, problem: str) -> None:
        self._problems.append((name, problem))

    def _translate_moments(self) -> None:
        """Give another framework's moments the names that they have in this job."""
        for name in sorted(self._stored_names.keys() - self._job_names):
            own = next((other for other in self._conventions.synonyms(name) if other in self._job_names), None)
            if own and own not in self._stored_names:
                self._stored_names[own] = stored = self._stored_names.pop(name)
                self._report.renamed[stored] = own

    def _prefer_masters(self, wanted: tuple[GlobalTensor, ...]) -> None:
        """A weight that is now as wide as its stored master needs no master, and carries on from that one's values."""
        dtypes = {tensor.name: tensor.dtype for tensor in wanted if tensor.role == MODEL}
        for name in sorted(self._stored_names.keys() - self._job_names):
            weight = self._conventions.mastered_weight(name) or ""
            master = self._source.tensors[self._stored_names[name]]
            if weight in self._stored_names and master.role == OPTIMIZER and master.dtype == dtypes.get(weight):
                self._stored_names[weight] = self._stored_names.pop(name)

    @cached_property
    def _saved(self) -> dict[str, GlobalTensor]:
        return {tensor.name: tensor for tensor in self._source.job.tensors} if self._source.job else {}

    @cached_property
    def _add_ons(self) -> tuple[set[str | None], set[str | None]]:
        """The add-ons that the job has gained as a whole, and those that it has left off."""
        if self._same_model:
            return set(), set()
        ours, theirs = (set(map(names.add_on_of, side)) for side in (self._job_names, self._stored_names))
        return ours - theirs - {None}, (theirs - ours) & names.DETACHABLE_ADD_ONS

    def _selects(self, name: str, is_optimizer: bool) -> bool:
        if is_optimizer and self._options.weights_only:
            return False
        return self._options.selects(name, OPTIMIZER if is_optimizer else MODEL)

    def _rename(self) -> dict[str, str]:
        if self._options.rename is None:
            return dict(zip(self._source.tensors, self._source.tensors, strict=True))
        stored_names: dict[str, str] = {}
        for stored in self._source.tensors:
            name = self._options.renamed(stored)
            if stored_names.setdefault(name, stored) != stored:
                self._refuse(name, f"rename turns both {stored_names[name]!r} and {stored!r} into {name!r}")
            if name != stored:
                self._report.renamed[stored] = name
        return stored_names

    def _layout_comparison(self) -> Callable[[Shape, Shape], bool]:
        job, saved = self._job, self._source.job

        @cache
        def same(wanted: Shape, stored: Shape) -> bool:
            return saved is not None and [job.layouts[i] for i in wanted] == [saved.layouts[i] for i in stored]

        return same

    def _pair(self, tensor: GlobalTensor, stored: str, *, is_master: bool = False) -> None:
        info, saved = self._source.tensors[stored], self._saved.get(stored)
        is_same_layout = saved is not None and self._same_layouts(tensor.layouts, saved.layouts)
        if saved and not is_same_layout and tensor.role == MODEL:  # state may be saved by fewer ranks than load it
            self._report.same_layout = False
        repack = False
        if info.shape != tensor.shape or info.packing != tensor.packing:
            # Such as one value per local head, or a table of rates for a run that has been made longer.
            if names.leaf(tensor.name) in names.OPTIONAL_SCRATCH or self._conventions.is_learning_rate(tensor.name):
                self._report.missing.append(tensor.name)
                return
            repack = self._check_shape(tensor, info)
        if info.dtype != tensor.dtype and not is_master:
            self._check_cast(tensor, info)
        whose = self._copies.choose(tensor, stored, saved, is_same_layout)
        if whose is None:
            self._refuse(tensor.name, self._source.why_copies_differ(stored))
        self._matches[tensor.name] = Match(stored, repack, whose or Whose.ANY)

    def _check_shape(self, tensor: GlobalTensor, info: TensorInfo) -> bool:
        """Returns whether the rows have to be rearranged."""
        ours, theirs = tensor.packing, info.packing
        # Without the mark, nothing says in which order the rows are, so it has to be on both sides.
        our_parts, their_parts = (
            f"{p.parts} on dim {p.dim}" if p and len(p.parts) > 1 else None for p in (ours, theirs)
        )
        plain_shape = tensor.plain_shape
        if their_parts and not our_parts:
            self._refuse(
                tensor.name, f"{tensor.name!r} was saved fused per rank; declare that here too, with mark_fused"
            )
        elif our_parts and not their_parts:
            self._refuse(
                tensor.name,
                f"{tensor.name!r} was saved without mark_fused, so the order of its rows is unknown; load it "
                "unmarked on the layout that saved it, then mark it and save",
            )
        elif our_parts != their_parts:
            self._refuse(tensor.name, f"{tensor.name!r} is fused from parts {our_parts} here but {their_parts} there")
        elif info.shape == tensor.shape and not (ours and theirs):
            return False  # padding that only one side declares
        elif plain_shape != info.plain_shape:
            self._refuse(tensor.name, f"{tensor.name!r} has shape {plain_shape} here but {info.plain_shape} there")
        return True

    def _check_cast(self, tensor: GlobalTensor, info: TensorInfo) -> None:
        are_floats = DTYPES[info.dtype].is_float and DTYPES[tensor.dtype].is_float
        is_counter = tensor.name == self._conventions.step_counter and {info.dtype, tensor.dtype} == {"int32", "int64"}
        if is_counter or is_lossless(info.dtype, tensor.dtype) or (are_floats and self._options.cast):
            self._report.cast[tensor.name] = info.dtype, tensor.dtype
        else:
            advice = " (pass cast=True to convert)" if are_floats else ""
            self._refuse(tensor.name, f"{tensor.name!r} is {tensor.dtype} here but {info.dtype} there{advice}")

    def _refresh_masters(self) -> None:
        """A master that is not loaded would overwrite its freshly loaded weight at the next step."""
        for tensor in self._job.tensors:
            if tensor.role == OPTIMIZER and tensor.name not in self._matches:
                weight = self._conventions.mastered_weight(tensor.name)
                if weight in self._matches:
                    self._pair(tensor, self._matches[weight].stored, is_master=True)
                    self._report.refreshed_masters.append(tensor.name)

    def _note_missing(self, absent: list[GlobalTensor]) -> None:
        self._report.missing += [tensor.name for tensor in absent]
        is_foreign = self._source.job is None
        needed = [t for t in absent if not self._is_optional(t.name) and not (t.buffer and is_foreign)]
        needed = [tensor for tensor in needed if names.add_on_of(tensor.name) not in self._add_ons[0]]
        if not needed or not self._options.strict:
            return
        if not self._source.has_optimizer and all(tensor.role == OPTIMIZER for tensor in needed):
            self._refuse(
                needed[0].name, "it holds no optimizer state (pass weights_only=True, or give a step that does)"
            )
        else:
            self._lacking = [tensor.name for tensor in needed]
            lacking = some_of(self._lacking)
            self._refuse(needed[0].name, f"it lacks {lacking} (see `rename`, `exclude` and strict=False)")

    def _note_unexpected(self, wants_optimizer: bool, whole_model: bool) -> None:
        averaged = self._averages_in_use()
        for name, stored in self._stored_names.items():
            if name in self._job_names or stored in self._source.spare:
                continue
            is_optimizer = self._source.tensors[stored].role == OPTIMIZER
            is_unwanted = self._conventions.is_bookkeeping(name) or (is_optimizer and not wants_optimizer)
            if (is_unwanted and stored not in averaged) or not self._selects(name, is_optimizer):
                continue
            is_translated = is_optimizer and self._report.other_runtime
            if is_translated and self._conventions.is_setting(name):
                self._report.not_carried_over.append(name)
            elif not (is_translated and self._conventions.is_counter(name)):
                self._report.unexpected.append(name)
        refused = [name for name in self._report.unexpected if not self._may_be_unused(name)]
        if refused and whole_model and self._options.strict:
            self._shows_unused, unused = True, some_of(refused)
            self._refuse(refused[0], f"no rank has a place for {unused} (see `rename`, `exclude` and strict=False)")

    def _averages_in_use(self) -> set[str]:
        """The stored tensors of each copy of the weights in `extra` that this load fills."""
        keys = keys_by_tensor(self._source)
        filled = {keys.get(match.stored) for match in self._matches.values()} if keys else set()
        return {stored for stored, key in keys.items() if key in filled}

    def _is_optional(self, name: str) -> bool:
        is_spare = bool(self._report.other_runtime) and self._conventions.is_spare(name)
        return is_spare or self._conventions.is_optional(name) or is_derived(name, self._state, self._report)

    def _may_be_unused(self, name: str) -> bool:
        gained, left_off = self._add_ons
        if self._is_optional(name) or names.add_on_of(name) in left_off:
            return True
        # Training a new add-on freezes the other weights, which then have no optimizer state.
        is_state = self._source.tensors[self._stored_names[name]].role == OPTIMIZER
        return bool(gained) and is_state and names.weight_of(name, self._job_names) is not None
