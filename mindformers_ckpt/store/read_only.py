"""What stores that can only be read have in common."""

from mindformers_ckpt.store.interface import DeniedError, Store, Upload


class ReadOnlyStore(Store):
    """Refuses every change. A subclass gives `url`, `open`, `list` and `stat`."""

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        raise self._refusal(key)

    def put(self, key: str, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        raise self._refusal(key)

    def delete(self, key: str) -> None:
        raise self._refusal(key)

    def _refusal(self, key: str) -> DeniedError:
        return DeniedError(f"{self.url(key)} can only be read", file=self.url(key))
