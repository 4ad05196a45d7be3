"""Completing a folder of tensor files with the manifest and MindFormers' two files."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.mindformers import writer as mindformers_writer
from mindformers_ckpt.formats.native.manifest import (
    FileRecord,
    Files,
    Lineage,
    Progress,
    Summary,
    encode_assignment,
    encode_manifest,
)
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.store.filesystem import FileSystem

_WRITE_BYTES = 1 << 20


class RankFile(Struct, frozen=True, array_like=True):
    """A durable tensor file."""

    kind: paths.FileKind
    rank: int
    digest: str
    content: str
    nbytes: int


class IndexWriter:
    """Holds what only depends on the plan, so that it is rendered once."""

    def __init__(self, fs: FileSystem, assignment: Assignment, prefix: str | None, *, metadata: bool = True) -> None:
        self._fs = fs
        self._assignment = assignment
        self._prefix = prefix
        self._encoded = encode_assignment(assignment)
        self._refusal = mindformers_writer.why_inexpressible(assignment)
        # MindFormers needs no metadata.json for one card, and writes none itself.
        self._needs_metadata = assignment.job.world_size > 1
        if self._needs_metadata and not metadata:
            self._refusal = "it was saved with mindformers_metadata=False"
        self._rendered: tuple[Path, FileRecord] | None = None

    def write(
        self,
        folder: Path,
        final_folder: Path,
        progress: Progress,
        lineage: Lineage,
        attempt: str,
        files: Iterable[RankFile],
        *,
        differing: tuple[str, ...] = (),
        extra: dict[str, tuple[int, ...]] | None = None,
        common: Mapping[str, Any] | None = None,
        non_finite_weight: str | None = None,
    ) -> Summary:
        """On return `folder` is a whole, durable checkpoint, ready to be renamed to `final_folder`."""
        files = sorted(files, key=lambda file: (file.kind, file.rank))
        by_rank: dict[paths.FileKind, dict[int, FileRecord]] = {}
        for file in files:
            by_rank.setdefault(file.kind, {})[file.rank] = FileRecord(file.digest, file.nbytes)
        sidecars: dict[Any, FileRecord] = {
            paths.COMMON: self._write(folder / paths.COMMON, [mindformers_writer.render_common(progress, common or {})])
        }
        refusal = (
            self._refusal
            or mindformers_writer.why_copies_inexpressible(self._assignment, frozenset(differing))
            or (progress.base and "it holds only the trainable weights")
        )
        if refusal:
            sidecars[paths.METADATA] = self._write(
                folder / paths.METADATA, [mindformers_writer.render_refusal(refusal)]
            )
        elif self._needs_metadata:
            sidecars[paths.METADATA] = self._write_metadata(folder / paths.METADATA)
            self._rendered = final_folder / paths.METADATA, sidecars[paths.METADATA]
        weights = [file.content for file in files if file.kind == "model" or (differing and file.kind == "copies")]
        summary = Summary(
            progress,
            lineage,
            attempt,
            created=time.time(),
            world_size=self._assignment.job.world_size,
            has_optimizer="optimizer" in by_rank,
            nbytes=sum(file.nbytes for file in files),
            weights_digest=checksums.digest(" ".join(weights).encode()),
            non_finite_weight=non_finite_weight,
        )
        text = encode_manifest(summary, Files(self._prefix, by_rank, sidecars, differing, extra or {}), self._encoded)
        self._fs.write_bytes(folder / paths.MANIFEST, text, durable=True)
        self._fs.sync_folder(folder)
        return summary

    def _write_metadata(self, path: Path) -> FileRecord:
        """Copy the last step's if it is still there and intact."""
        if self._rendered:
            earlier, record = self._rendered
            with suppress(FileNotFoundError):
                if self._write(path, self._fs.read_chunks(earlier)) == record:
                    return record
            self._fs.remove(path)
        return self._write(path, mindformers_writer.render_metadata(self._assignment, self._prefix))

    def _write(self, path: Path, chunks: Iterable[bytes | bytearray]) -> FileRecord:
        running, pending, written = checksums.running_sum(), bytearray(), 0
        with closing(self._fs.create(path)) as file:
            for chunk in chunks:
                running.update(chunk)
                pending += chunk
                if len(pending) >= _WRITE_BYTES:
                    file.write(pending, written)
                    written, pending = written + len(pending), bytearray()
            file.write(pending, written)
            file.sync()
        return FileRecord(running.hexdigest(), written + len(pending))
