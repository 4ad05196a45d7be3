"""A tensor that the model holds under two names can take only one value."""

from collections.abc import Mapping

from mindformers_ckpt.convert.recorded import ties_of
from mindformers_ckpt.convert.view import are_equal
from mindformers_ckpt.engine.load.matching import Match
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source


def check_shared_tensors(source: Source, state: LocalState, matches: Mapping[str, Match]) -> None:
    """Raise if the model ties two tensors that the folder has apart, since whichever came last would win."""
    ties, seen = ties_of(source), dict[int, str]()
    for shard, tensor in zip(state.shards, state.tensors, strict=True):
        if shard.name in matches:
            stored = matches[shard.name].stored
            first = seen.setdefault(id(tensor), stored := ties.get(stored, stored))
            if first != stored and not are_equal(source, {name: source.tensors[name] for name in (first, stored)}):
                raise MismatchError(
                    f"{first!r} and {stored!r} differ in {source.path}, but are one tensor in the model. Give the "
                    "model a tensor for each, as tie_word_embeddings=False does, or leave one out with `exclude`.",
                    file=source.path,
                    tensor=shard.name,
                )
