"""The renamings and conversions that `transformers` applies to a folder, restated as the names of our rules."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mindformers_ckpt.convert.families.common import DERIVED
from mindformers_ckpt.convert.rules import EXPERT
from mindformers_ckpt.layout.box import Shape


class FolderForm(NamedTuple):
    """How a folder stores one tensor. The fields are those of `Weight`."""

    folder: tuple[str, ...] | None = None
    experts: int = 0
    transposed: bool = False


def folder_forms(model: Any, shapes: Mapping[str, Shape]) -> dict[str, FolderForm]:
    """The form that `save_pretrained` would give each tensor, by its name in memory.

    A form counts only if `from_pretrained` would lead from it to the same tensor. Otherwise the tensor keeps its name,
    which `transformers` also reads, and if even that would be converted, it has no form.
    """
    mapping_of = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping
    applied = getattr(model, "_weight_conversions", None)
    if applied is None:  # it was not built from a folder, so nothing says that one would have another prefix
        applied = [one for one in mapping_of(model, add_legacy=False) if type(one).__name__ != "PrefixChange"]
    saving = _Transforms([one.reverse_transform() for one in reversed(applied)])
    loading, backbone = _Transforms(mapping_of(model)), model.base_model_prefix
    forms = {name: saving.form_of(name, shapes[name]) for name in sorted(shapes)}

    def leads_back(name: str, form: FolderForm) -> bool:
        for part in form.folder or (name,):
            loaded = loading.loaded_as(part, form)
            spellings = [loaded, f"{backbone}.{loaded}", loaded.removeprefix(f"{backbone}.")]
            # A name that the model has is left alone if it would become one that the model lacks.
            if next((one for one in spellings if one in shapes), part if loaded else "") != name:
                return False
        return True

    checked = {}
    # Some renamings apply only after another has, so the order is that in which a folder is read.
    for name in sorted(forms, key=lambda name: forms[name].folder or (name,)):
        choices = (form for form in (forms[name], FolderForm()) if form.folder != () and leads_back(name, form))
        checked[name] = next(choices, FolderForm(()))
    return checked


class _Transforms:
    """The transforms of one direction. A renaming changes only a name, and a converter has `operations` too."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        self._renamings = [one for one in transforms if not _operations(one)]
        self._converters = [one for one in transforms if _operations(one)]

    def form_of(self, name: str, shape: Shape) -> FolderForm:
        """On the way to a folder, the converter comes first."""
        converter, converted, pattern = self._converted(name)
        if converter is None:
            renamed = self._renamed(name)
            return FolderForm(None if renamed == name else (renamed,))
        targets, sources = converter.target_patterns, converter.source_patterns
        parts = tuple(self._renamed(converted.replace(targets[0], target)) for target in targets)
        match _operations(converter):
            case [("SplitModulelist", 0)] | [("Chunk", 1), ("SplitModulelist", 0)] if len(sources) == 1:
                return FolderForm(tuple(part.replace("*", EXPERT) for part in parts), experts=shape[0])
            case [("Chunk", 0)] if "*" not in parts[0] and shape[0] % len(parts) == 0:
                return FolderForm(parts)
            case [("Concatenate", 0)] if "*" not in pattern and _cuts_equally(converter):
                return FolderForm((f"{parts[0]}{DERIVED}{sources.index(pattern)}/{len(sources)}",))
            case [("Transpose", dims)] if {dim % len(shape) for dim in dims} == {len(shape) - 2, len(shape) - 1}:
                return FolderForm(parts, transposed=True)
        return FolderForm(())

    def loaded_as(self, stored: str, form: FolderForm) -> str:
        """The tensor that loading makes from `stored`, one of the names in `form`. Empty if not by that form."""
        stored, _, cut = stored.replace(EXPERT, "0").partition(DERIVED)
        converter, loaded, _ = self._converted(self._renamed(stored))
        is_plain = not (cut or form.experts or form.transposed or len(form.folder or ()) > 1)
        if is_plain != (converter is None):
            return ""
        if cut:
            targets = converter.target_patterns
            loaded = loaded.replace(targets[0], targets[int(cut.partition("/")[0])])
        return loaded

    def _renamed(self, name: str) -> str:
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    def _converted(self, name: str) -> tuple[Any, str, str]:
        """The first converter that applies, the name of its first result, and the pattern that matched."""
        for converter in self._converters:
            converted, pattern = converter.rename_source_key(name)
            if pattern is not None:
                return converter, converted, pattern
        return None, name, ""


def _operations(transform: Any) -> list[tuple[str, Any]]:
    """Each with its dim or dims. A transpose that goes by the shape leaves the model's own tensor as it is."""
    return [
        (type(one).__name__, (one.dim0, one.dim1) if hasattr(one, "dim0") else getattr(one, "dim", None))
        for one in getattr(transform, "operations", ())
        if not getattr(one, "check_dims", False)
    ]


def _cuts_equally(joining: Any) -> bool:
    return type(joining.operations[0].reverse_op).__name__ == "Chunk"
