"""An upload into a root, whose file appears only once it is whole, and only while the root is locked."""

from collections.abc import Callable
from contextlib import suppress

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.store.interface import Buffer, Upload
from mindformers_ckpt.store.location import Location


class LockedUpload(Upload):
    """Writes `draft`, and renames it to `file` unless it is that already."""

    def __init__(
        self, file: Location, draft: Location, body_bytes: int, header_bytes: int, confirm_lock: Callable[[], None]
    ) -> None:
        self._file, self._confirm_lock = file, confirm_lock
        self._draft = None if draft == file else draft
        try:
            self._upload = draft.create(body_bytes, header_bytes)
        except BaseException:
            self._delete_draft()
            raise
        self.threads = self._upload.threads
        self._is_open = True

    def write(self, data: Buffer, offset: int) -> None:
        self._upload.write(data, offset)

    def finish(self, header: Buffer = b"") -> None:
        self._confirm_lock()
        self._upload.finish(header)
        self._close_upload()
        if self._draft:
            self._draft.rename(self._file)
            self._draft = None

    def close(self) -> None:
        try:
            self._close_upload()
        finally:
            self._delete_draft()

    def _close_upload(self) -> None:
        if self._is_open:
            self._is_open = False
            self._upload.close()

    def _delete_draft(self) -> None:
        if self._draft:
            with suppress(StorageError):
                self._draft.delete()
            self._draft = None
