"""Checking a step's small values against the job's: those of `extra`, and those that modules and optimizers keep."""

from collections.abc import Callable, Mapping
from typing import Any

from mindformers_ckpt.engine.extra import LIBRARY_KEYS, encode_part, place_of
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.load.restoring import ConflictError, Restore, Restorer
from mindformers_ckpt.engine.load.value_tensors import ValueTensors
from mindformers_ckpt.engine.state import LocalState, OwnValues
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE, OPTIMIZER_STATE, StoredTensors, is_placeholder
from mindformers_ckpt.formats.merged_values import joined_blob
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.values import Merged, decode_value
from mindformers_ckpt.layout.shard import MODEL


class StoredValues:
    """Plans one rank's restoration from one step. A rank gets its own values back on the same layout.

    On another, it gets those of all the ranks that saved, merged by their paths.
    """

    def __init__(self, source: Source, state: LocalState, options: LoadOptions, report: LoadReport, rank: int) -> None:
        self._source, self._state, self._options, self._report, self._rank = source, state, options, report, rank

    def plan_extra(self, extra: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
        """Return the call that restores `extra`, and gives all of its stored values."""
        source, report, restorer = self._source, self._report, self._restorer()

        def is_selected(key: str) -> bool:
            is_users = key not in LIBRARY_KEYS and key not in self._state.extra_as_tensors
            return is_users and self._options.selects(f"extra.{key}")

        stored, parts = self._read(is_selected), {}
        for key, value in stored.items():
            try:
                parts[key] = restorer.plan(key, extra.get(key), value)
            except ConflictError as error:
                raise _conflict(f"extra {key!r}", error, f"extra.{key}") from None
        absent = [key for key in extra if key not in stored and is_selected(key) and restorer.holds_state(extra[key])]
        if absent and self._options.strict and source.job is not None:
            raise MismatchError(
                f"{source.path} has no state for extra {some_of(absent)} (see `exclude` and strict=False)"
            )
        report.missing += [f"extra.{key}" for key in absent] + restorer.missing_parts
        report.first_copies += restorer.first_copies
        if report.other_runtime:
            report.not_carried_over += [*restorer.left_alone, "the framework's random generators"]
        return _after_preparing(restorer, parts)

    def plan_own_values(self) -> None:
        """Tell the state's `own_values` how they are restored."""
        own_values = self._state.own_values
        self._plan_modules(own_values.get(MODULE_STATE, OwnValues()))
        if not self._options.weights_only and OPTIMIZER_STATE in own_values:
            self._plan_optimizers(own_values[OPTIMIZER_STATE])

    def _plan_modules(self, own: OwnValues) -> None:
        source, options = self._source, self._options
        stored = {options.renamed(name): value for name, value in self._read_own(MODULE_STATE).items()}
        names = [name for name in own.current if options.selects(name)]
        lacking = [name for name in names if name not in stored and name not in own.optional]
        unused = [name for name in stored if name not in own.current and options.selects(name)]
        if unused:  # those of other stages' modules are no concern of this rank
            modules = {shard.name.rpartition(".")[0] for shard in self._state.shards if shard.role == MODEL} - {""}
            unused = [name for name in unused if name.rpartition(".")[0] in modules and stored[name] is not None]
        if lacking and options.strict and source.job is not None and not self._report.other_runtime:
            message = f"{source.path} lacks {some_of(lacking)} (see `rename`, `exclude` and strict=False)"
            raise MismatchError(message, tensor=lacking[0])
        self._report.missing += lacking
        self._report.unexpected += unused
        self._plan_own(own, {name: stored[name] for name in names if name in stored})

    def _plan_optimizers(self, own: OwnValues) -> None:
        """A rank's second optimizer of a kind is `<kind>#1`. Equal states fit any number of optimizers."""
        stored = self._read_own(OPTIMIZER_STATE)
        names = [name for name in own.current if not self._options.excludes(name)]
        for kind in {name.partition("#")[0]: None for name in names}:
            theirs, ours = ([n for n in side if n.partition("#")[0] == kind] for side in (stored, own.current))
            if theirs and sorted(theirs) != sorted(ours):
                states = {encode_part(stored[name], name, self._state.transfer) for name in theirs}
                if len(states) > 1 and self._options.differing_copies != "first":
                    raise _conflict(repr(kind), ConflictError(theirs[-1]), f"{kind}*")
                stored |= dict.fromkeys(ours, stored[kind])
        self._report.missing += [name for name in names if name not in stored and name not in own.optional]
        self._plan_own(own, {name: stored[name] for name in names if name in stored})

    def _plan_own(self, own: OwnValues, stored: Mapping[str, Any]) -> None:
        own.restore = dict
        if not stored:
            return
        restorer, states = self._restorer(), {}
        for name, value in stored.items():
            try:
                states[name] = restorer.state_for(own.current[name], value, name)
            except ConflictError as error:
                raise _conflict(repr(name), error, name) from None
        self._report.first_copies += restorer.first_copies
        own.restore = _after_preparing(restorer, {name: lambda state=state: state for name, state in states.items()})

    def _restorer(self) -> Restorer:
        state, report = self._state, self._report
        tensors = ValueTensors(self._source, state, self._options, self._rank, report.same_layout)
        cannot_take = state.belongs_to_framework if report.other_runtime else lambda _: False
        return Restorer(state.transfer, tensors, strict=self._options.strict, cannot_take=cannot_take)

    def _read(self, wanted: Callable[[str], bool]) -> dict[str, Any]:
        source, to_tensor = self._source, self._state.transfer.to_tensor
        blobs = source.extra_blobs(self._rank, wanted)
        if not self._report.same_layout:
            blobs |= {key: joined_blob(source, key)[0] for key in blobs if key in source.differing_extra}
        values = {key: decode_value(blob, key, to_tensor, with_nodes=True) for key, blob in blobs.items()}
        return values | {key: StoredTensors(source, key, to_tensor) for key in values if is_placeholder(values[key])}

    def _read_own(self, key: str) -> dict[str, Any]:
        values = self._read(key.__eq__).get(key, {})
        values = values.mapping if isinstance(values, Merged) else values
        if not isinstance(values, dict):
            raise MismatchError(f"{self._source.path} holds {place_of(key)} in an unknown form")
        return values


def _after_preparing(restorer: Restorer, parts: Mapping[str, Restore]) -> Callable[[], dict[str, Any]]:
    def restore_all() -> dict[str, Any]:
        restorer.prepare()
        return {key: restore() for key, restore in parts.items()}

    return restore_all


def _conflict(what: str, error: ConflictError, pattern: str) -> MismatchError:
    return MismatchError(
        f"the saved values of {what} differ between ranks, at {error}, so they load only on the layout that saved them "
        f"(or pass exclude='{pattern}', or differing_copies=\"first\" for the lowest rank's)"
    )
