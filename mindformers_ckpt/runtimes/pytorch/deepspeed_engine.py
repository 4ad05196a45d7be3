"""What DeepSpeed's engine keeps besides its module and its optimizer."""

from collections.abc import Mapping
from typing import Any

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCHEDULER = "lr_scheduler"


def engine_state(engine: Any) -> dict[str, Any]:
    state = {name: int(getattr(engine, name)) for name in _COUNTERS}
    if scheduler := own_scheduler(engine):
        state[_SCHEDULER] = scheduler.state_dict()
    return state


def load_engine_state(engine: Any, state: Mapping[str, Any]) -> None:
    for name in _COUNTERS:
        setattr(engine, name, state[name])
    # This decides when the engine next updates. No gradients are stored, and their number may have changed.
    engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
    if _SCHEDULER in state and (scheduler := own_scheduler(engine)):
        scheduler.load_state_dict(state[_SCHEDULER])


def own_scheduler(engine: Any) -> Any:
    """One of DeepSpeed's, which the engine builds from its config. Any other goes in `extra`."""
    scheduler = engine.lr_scheduler
    return scheduler if type(scheduler).__module__.startswith("deepspeed.") else None
