"""The default generators of the CPU and of this rank's cards.

A card's state is stored by its place among the rank's cards, since a resumed rank may be given another card.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mindformers_ckpt.runtimes.pytorch import device_lookup
from mindformers_ckpt.runtimes.pytorch.device_copies import on_card


def random_state(cards: Sequence[Any]) -> dict[str, Any]:
    """`cards` are those that hold the rank's tensors."""
    states = {"cpu": torch.get_rng_state().numpy()}
    for place, card in enumerate(_with_default(cards)):
        with on_card(card):  # torch_npu's generator asks for the current card's stream, which would open card 0
            states[_key(card.type, place)] = torch.get_device_module(card).get_rng_state(card).numpy()
    return states


def set_random_state(states: Mapping[str, Any], cards: Sequence[Any]) -> bool:
    """Return whether the next draws are the stored run's, which they are not after a change of device."""
    torch.set_rng_state(torch.from_numpy(states["cpu"]))
    kind = device_lookup.card_type()
    stored = [torch.from_numpy(states[key]) for n in range(len(states)) if (key := _key(kind, n)) in states]
    if not stored or not torch.get_device_module(kind).is_available():
        return not cards and len(states) == 1
    if not cards:
        _set_on_every_card(torch.get_device_module(kind), stored[0])
        return len(stored) == 1
    targets = _with_default(cards)
    for card, state in zip(targets, stored, strict=False):
        with on_card(card):
            torch.get_device_module(card).set_rng_state(state, card)
    return len(cards) <= len(stored) <= len(targets)


def _with_default(cards: Sequence[Any]) -> list[Any]:
    """A job whose weights are offloaded to the host still draws on a card."""
    return [card for card in dict.fromkeys([*cards, device_lookup.default_card()]) if card]


def _key(kind: str | None, place: int) -> str:
    return f"{kind}.{place}" if place else f"{kind}"


def _set_on_every_card(module: Any, state: Any) -> None:
    """The job has yet to show which card it takes. As with `manual_seed`, all get the state, and none is opened."""
    state = state.clone()

    def set_all() -> None:
        for generator in module.default_generators:
            generator.set_state(state)

    if hasattr(module, "_lazy_seed_tracker"):
        module._lazy_call(set_all, seed_all=True)  # `set_rng_state` would be undone by a seed that is queued already
    else:
        for index in range(module.device_count()):
            module.set_rng_state(state, index)
