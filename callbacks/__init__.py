"""Trainer callbacks that walk every stage. They need no MindFormers, and also run inside it."""

from mindformers_ckpt.callbacks.base import CallbackHandler, TrainerCallback
from mindformers_ckpt.callbacks.building import build_callbacks
from mindformers_ckpt.callbacks.checkpoint import CheckpointCallback
from mindformers_ckpt.callbacks.drop_in import DropIn, install
from mindformers_ckpt.callbacks.loss import LossCallback
from mindformers_ckpt.callbacks.max_logits import MaxLogitsMonitor
from mindformers_ckpt.callbacks.model_train import for_model_train
from mindformers_ckpt.callbacks.state import Progress, TrainerState

__all__ = [
    "CallbackHandler",
    "CheckpointCallback",
    "DropIn",
    "LossCallback",
    "MaxLogitsMonitor",
    "Progress",
    "TrainerCallback",
    "TrainerState",
    "build_callbacks",
    "for_model_train",
    "install",
]
