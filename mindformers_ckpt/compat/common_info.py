"""MindFormers' record of training progress, as in common.json."""

import json
from dataclasses import asdict, dataclass

from mindformers_ckpt.formats.mindformers.reader import MAX_COMMON_BYTES, read_json
from mindformers_ckpt.formats.native.manifest import read_manifest
from mindformers_ckpt.formats.paths import MANIFEST
from mindformers_ckpt.store.location import PathLike, locate


@dataclass
class CommonInfo:
    """A run's progress, with the fields of MindFormers' `common.json`.

    Attributes:
        epoch_num: The epoch.
        step_num: The step within that epoch.
        global_step: The step within the run.
        loss_scale: The loss scale.
        global_batch_size: The samples in one step, over all ranks.
        consumed_samples: The samples that the run has trained on.
        ckpt_status: MindFormers' code for the checkpoint's health.
        skipped_samples: The samples that the run has passed over. MindFormers has no such field, so `common.json` adds
            them to `consumed_samples`.

    Example:
        >>> CommonInfo.load_common("saved/iteration_00000002/common.json").global_step
        2
    """

    epoch_num: int | None = None
    step_num: int | None = None
    global_step: int | None = None
    loss_scale: float | None = None
    global_batch_size: int | None = None
    consumed_samples: int | None = None
    ckpt_status: int | None = None
    skipped_samples: int = 0

    @classmethod
    def load_common(cls, common_filename: PathLike) -> "CommonInfo":
        """Read a `common.json`.

        Args:
            common_filename: The file's path or URL.
        """
        info = read_json(locate(common_filename), cls, MAX_COMMON_BYTES)
        if info.consumed_samples is not None and ((folder := locate(common_filename).parent) / MANIFEST).exists():
            info.skipped_samples = read_manifest(folder).summary.progress.skipped_samples
            info.consumed_samples -= info.skipped_samples
        if info.consumed_samples is None and info.global_step is not None and info.global_batch_size:
            info.consumed_samples = info.global_step * info.global_batch_size
        return info

    def save_common(self, common_filename: PathLike) -> None:
        """Write a `common.json`.

        Args:
            common_filename: The file's path or URL.
        """
        fields = asdict(self)
        inferred = (self.global_step or 0) * (self.global_batch_size or 0)
        if skipped := fields.pop("skipped_samples"):
            fields["consumed_samples"] = (self.consumed_samples or inferred) + skipped
        elif self.consumed_samples in (None, inferred or None):
            del fields["consumed_samples"]  # it can be inferred, and releases before 2.1 refuse the key
        locate(common_filename).put(json.dumps(fields, indent=4).encode())
