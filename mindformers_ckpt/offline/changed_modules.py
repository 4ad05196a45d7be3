"""Finding what has been trained besides the adapters, which an export of those must not lose."""

from collections.abc import Collection, Mapping

from mindformers_ckpt.convert.folders.leftovers import is_leftover
from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.tables.links import Link
from mindformers_ckpt.convert.view import are_equal
from mindformers_ckpt.convert.wrappers import adapted_weight, is_trained_copy
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.offline.trained_model import TrainedModel
from mindformers_ckpt.offline.trained_step import TrainedStep

MERGE_INSTEAD = "Export the merged model instead, with export_hf and merge_lora."


def changed_modules(
    trained: TrainedModel, original: FromHuggingFace | None, adapted: Collection[str], links: Mapping[str, Link]
) -> list[str]:
    """The weights that have to go with the adapters: those of each module that training has changed."""
    weights, config = trained.weights, trained.target.config
    names = [
        name
        for name, info in weights.tensors.items()
        if info.role == MODEL
        and not (adapted_weight(name) or trained.table.is_skipped(name) or is_leftover(name, info.shape, config))
    ]
    changed = {name for name in names if not is_original(trained.step, original, weights.stored_as[name], name)}
    # PEFT unties a module that it replaces, so a model that has one tensor for both needs both replaced. A copy
    # that PEFT has made was untied in training already.
    ties = original.ties if original else {}
    in_place = {name for name in changed if not is_trained_copy(weights.stored_as[name])}
    repeats = {name: first for name, first in ties.items() if first in in_place}
    if absent := [name for name in repeats if name not in names]:
        weights.show_also({name: repeats[name] for name in absent})
    changed.update(absent)

    def module(name: str) -> str:
        return module_of(links[name].hf[0][0] if name in links else name)

    # The bias of an adapted layer can go alone. Any other module is replaced with all that is in it.
    prefixes = tuple({f"{module(name)}." for name in changed}.difference(f"{module(name)}." for name in adapted))
    changed.update(name for name in names if f"{module(name)}.".startswith(prefixes))
    if beyond := sorted(name for name in changed if name in adapted or "." not in name or ".experts." in name):
        raise UnsupportedFormatError(
            f"{some_of(beyond, 3)} in {weights.path} differ from those in {trained.target.folder}, and an adapter "
            f"cannot replace them. {MERGE_INSTEAD}",
            file=weights.path,
            tensor=beyond[0],
        )
    return sorted(changed)


def is_original(step: TrainedStep, original: Source | None, stored: str, name: str) -> bool:
    """Whether the step's weight `stored` is what the folder's weights, `original`, have as `name`."""
    weights = step.adapter.weights
    if step.is_from_folder(stored):
        return True
    if original is None:
        if isinstance(step.stored, LayeredSource):
            return stored in weights.spare
        raise MismatchError(
            f"{step.folder} has no weights, so nothing says whether {name!r} was trained. Pass the whole folder of "
            "the model as `config_from`.",
            file=step.folder,
        )
    if name not in original.tensors:
        return False
    both = LayeredSource(Aliased(weights, {"ours": stored}), Aliased(original, {"theirs": name}))
    return are_equal(both, {"ours": both.tensors["ours"], "theirs": both.tensors["theirs"]})


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
