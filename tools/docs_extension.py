"""Teaches griffe, which reads the source for the reference, two of the library's habits."""

import re
from typing import Any

import griffe


class Habits(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """A section is formatted as a Python session only if its title is in the plural."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Give a Struct that users build, in Python or in YAML, a signature that shows its defaults."""
        if [str(base) for base in cls.bases] != ["Struct"]:
            return
        cls.bases = []
        if "forbid_unknown_fields" in cls.keywords:
            kinds = griffe.ParameterKind
            kind = kinds.keyword_only if "kw_only" in cls.keywords else kinds.positional_or_keyword
            fields = [field for field in cls.members.values() if "instance-attribute" in field.labels]
            parameters = [griffe.Parameter(field.name, default=field.value, kind=kind) for field in fields]
            cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))
