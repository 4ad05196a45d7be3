"""Completing a folder of tensor files with the manifest and MindFormers' two files."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import astuple

from mindformers_ckpt.formats import extra_tensors, paths
from mindformers_ckpt.formats.mindformers import writer as mindformers_writer
from mindformers_ckpt.formats.native.manifest import (
    FORMAT_VERSION,
    FileRecord,
    Files,
    Lineage,
    Manifest,
    Progress,
    Summary,
    TensorFile,
    encode_assignment,
    encode_manifest,
)
from mindformers_ckpt.formats.native.rank_writer import RankFile
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location

_WRITE_BYTES = 1 << 20
_MOST_KEPT_BYTES = 32 << 20  # of a `metadata.json` that stays in memory for the next save


def holds_optimizer(assignment: Assignment) -> bool:
    """Whether training could carry on from the step."""
    return any(extra_tensors.is_optimizer_state(tensor.name, tensor.role) for tensor in assignment.job.tensors)


class IndexWriter:
    """Holds what only depends on the plan, so that it is rendered once."""

    def __init__(self, assignment: Assignment, prefix: str | None, *, metadata: bool = True) -> None:
        self._assignment = assignment
        self._prefix = prefix
        self._encoded = encode_assignment(assignment)
        self._refusal = mindformers_writer.why_inexpressible(assignment)
        # MindFormers needs no metadata.json for one card, and writes none itself.
        self._needs_metadata = assignment.job.world_size > 1
        if self._needs_metadata and not metadata:
            self._refusal = "it was saved with mindformers_metadata=False"
        self._rendered: tuple[Location, FileRecord] | None = None
        self._kept: tuple[str, bytearray | None] | None = None  # the last tag, and its text unless that is too long

    def write(
        self,
        folder: Location,
        final_folder: Location,
        progress: Progress,
        lineage: Lineage,
        attempt: str,
        files: Iterable[RankFile],
        *,
        differing: tuple[str, ...] = (),
        extra: dict[str, tuple[int, ...]] | None = None,
        common: Mapping[str, Any] | None = None,
        non_finite_weight: str | None = None,
        tag: str | None = None,
        version: int = FORMAT_VERSION,
    ) -> Summary:
        """On return `folder` is durable, and ready to be published as `final_folder`."""
        files = sorted(files, key=lambda file: (file.kind, file.rank, file.part))
        table = tuple(TensorFile(*astuple(file)[:-1]) for file in files)
        texts: dict[str, bytes | bytearray] = {paths.COMMON: mindformers_writer.render_common(progress, common or {})}
        if refusal := self.why_refused(progress, differing):
            texts[paths.METADATA] = mindformers_writer.render_refusal(refusal)
        elif tag and (metadata := self._short_metadata(tag)):
            texts[paths.METADATA] = metadata
        sidecars: dict[Any, FileRecord] = {
            name: FileRecord(checksums.digest(text), len(text)) for name, text in texts.items()
        }
        # Where files have a tag, MindFormers would without it read those of other attempts too.
        if paths.METADATA not in texts and (self._needs_metadata or tag):
            sidecars[paths.METADATA] = self._write_metadata(folder / paths.METADATA, tag)
            self._rendered = final_folder / paths.METADATA, sidecars[paths.METADATA]
        weights: Counter[tuple[str, int]] = Counter()
        for file in files:
            if file.kind == "model" or (differing and file.kind == "copies"):
                weights[file.kind, file.rank] += file.content
        summary = Summary(
            progress,
            lineage,
            attempt,
            created=time.time(),
            world_size=self._assignment.job.world_size,
            has_optimizer=holds_optimizer(self._assignment),
            nbytes=sum(file.nbytes for file in files),
            weights_digest=checksums.digest(repr([total % (1 << 64) for total in weights.values()]).encode()),
            non_finite_weight=non_finite_weight,
        )
        listed = Files(self._prefix, sidecars, table, differing, extra or {})
        if tag:
            texts[paths.spare_common(tag)] = texts[paths.COMMON]
        if tag and refusal:
            texts[paths.spare_refusal(tag)] = texts[paths.METADATA]
        texts[paths.MANIFEST] = encode_manifest(summary, listed, self._encoded, version)
        folder.store.each(lambda name: (folder / name).write_whole(texts[name]), texts)
        folder.sync()
        return summary

    def why_refused(self, progress: Progress, differing: tuple[str, ...]) -> str | None:
        """Why MindFormers has to be kept from reading the step, if it has."""
        return (
            self._refusal
            or mindformers_writer.why_copies_inexpressible(self._assignment, frozenset(differing))
            or ("it holds only the trainable weights" if progress.base else None)
        )

    def _short_metadata(self, tag: str) -> bytearray | None:
        """Return `metadata.json` if it is short enough to keep. It differs from the last save's only in the tag."""
        if self._kept:
            last_tag, text = self._kept
            text = text and text.replace(last_tag.encode(), tag.encode())
        else:
            text = _joined_if_short(mindformers_writer.render_metadata(self._assignment, self._prefix, tag))
        self._kept = tag, text
        return text

    def _write_metadata(self, path: Location, tag: str | None) -> FileRecord:
        """Copy the last step's if it is still there and intact."""
        if self._rendered and not tag:
            earlier, record = self._rendered
            with suppress(NotFoundError):
                if _write(path, earlier.chunks()) == record:
                    return record
            path.delete()
        return _write(path, mindformers_writer.render_metadata(self._assignment, self._prefix, tag))


def metadata_of(manifest: Manifest) -> bytes | None:
    """Render the `metadata.json` of a step whose files have a tag. Returns None unless it is the recorded one."""
    assignment, prefix, summary = manifest.assignment, manifest.files.prefix, manifest.summary
    record = manifest.files.sidecars.get("metadata.json")
    for was_wanted in (False, True):  # which the manifest does not say
        writer = IndexWriter(assignment, prefix, metadata=was_wanted)
        if refusal := writer.why_refused(summary.progress, manifest.files.differing):
            text = mindformers_writer.render_refusal(refusal)
        else:
            text = b"".join(mindformers_writer.render_metadata(assignment, prefix, summary.attempt))
        if record and checksums.digest(text) == record.digest:
            return text
    return None


def _joined_if_short(chunks: Iterable[bytes]) -> bytearray | None:
    text = bytearray()
    for chunk in chunks:
        text += chunk
        if len(text) > _MOST_KEPT_BYTES:
            return None
    return text


def _write(path: Location, chunks: Iterable[bytes | bytearray]) -> FileRecord:
    running = checksums.running_sum()

    def batches() -> Iterator[bytearray]:
        pending = bytearray()
        for chunk in chunks:
            running.update(chunk)
            pending += chunk
            if len(pending) >= _WRITE_BYTES:
                yield pending
                pending = bytearray()
        yield pending

    nbytes = path.write(batches())
    return FileRecord(running.hexdigest(), nbytes)
