"""The file in which MindFormers records an adapter's base and options, and where that base is now."""

from typing import Any

from msgspec import Struct

from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.mindformers.fingerprint import base_fingerprint
from mindformers_ckpt.formats.mindformers.reader import MAX_COMMON_BYTES, read_json
from mindformers_ckpt.formats.paths import ADAPTER_CONFIG
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.store.location import Location


class AdapterRecord(Struct):
    base_load_path: str = ""
    base_fingerprint: str | None = None
    lora_config: dict[str, Any] | None = None

    @property
    def copy_name(self) -> str:
        """The folder beside the step in which `copy` puts the base. No copy has the fingerprint, so its name does."""
        return "mindformers_base_" + checksums.digest(f"{self.base_fingerprint} {self.base_load_path}".encode())

    def find_base(self, step: Location) -> Location:
        """Return the copy beside the step if there is one, and else the recorded folder, unless that has changed."""
        if (copy := step.parent / self.copy_name).exists():
            return copy
        base = step.locate(self.base_load_path)
        # A root that has gained a step, for one, would give other weights than the adapter was trained on.
        if self.base_fingerprint and base.is_folder() and base_fingerprint(base) != self.base_fingerprint:
            raise MismatchError(
                f"the files in {base} have changed or been copied since {step} was trained on them. Pass the step or "
                "the folder that it was trained on as `base`.",
                file=base,
            )
        return base


def read_adapter_record(step: Location) -> AdapterRecord:
    """The record is empty if the step has none."""
    path = step / ADAPTER_CONFIG
    return read_json(path, AdapterRecord, MAX_COMMON_BYTES) if path.exists() else AdapterRecord()
