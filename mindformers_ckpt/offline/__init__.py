"""Reading, verifying, comparing and rewriting checkpoints with no model. It never imports a framework."""

from mindformers_ckpt.offline.averaging import Averaging, average
from mindformers_ckpt.offline.comparison import Comparison, diff
from mindformers_ckpt.offline.copying import CopiedStep, Copying, copy
from mindformers_ckpt.offline.export_adapter import export_adapter
from mindformers_ckpt.offline.export_hf import export_hf
from mindformers_ckpt.offline.inspection import Inspection, inspect
from mindformers_ckpt.offline.listing import Listing, list_steps
from mindformers_ckpt.offline.local_steps import LocalRun, clear_local, list_local
from mindformers_ckpt.offline.pinning import Pin, pin, unpin
from mindformers_ckpt.offline.pruning import Pruning, prune
from mindformers_ckpt.offline.resharding import Resharding, import_hf, reshard
from mindformers_ckpt.offline.rolling_back import Rollback, rollback
from mindformers_ckpt.offline.target import LayoutRule, TargetLayout
from mindformers_ckpt.offline.verification import Verification, verify

__all__ = [
    "Averaging",
    "Comparison",
    "CopiedStep",
    "Copying",
    "Inspection",
    "LayoutRule",
    "Listing",
    "LocalRun",
    "Pin",
    "Pruning",
    "Resharding",
    "Rollback",
    "TargetLayout",
    "Verification",
    "average",
    "clear_local",
    "copy",
    "diff",
    "export_adapter",
    "export_hf",
    "import_hf",
    "inspect",
    "list_local",
    "list_steps",
    "pin",
    "prune",
    "reshard",
    "rollback",
    "unpin",
    "verify",
]
