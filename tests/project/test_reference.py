"""The reference has every public name, and their docstrings describe every argument."""

import dataclasses
import inspect
import pkgutil
import re
from typing import Protocol

import pytest
import yaml

import mindformers_ckpt
from mindformers_ckpt import RangeReader, Store, Upload, callbacks, offline
from tests.support.paths import REPO

ENTRY = re.compile(r"^::: (\S+)\n(?: +options: (.+))?", re.MULTILINE)
SECTION = re.compile(r"^(?:Args|Keyword Args|Attributes):\n((?:(?: .*)?\n)+)", re.MULTILINE)
ENTRIES = {
    path: yaml.safe_load(options) or {}
    for page in sorted((REPO / "docs/reference").glob("*.md"))
    for path, options in ENTRY.findall(page.read_text())
}
# Users implement these and never call them, so each method states its contract in prose.
INTERFACES = (Store, RangeReader, Upload)


def described_in(value):
    sections = "".join(SECTION.findall(inspect.cleandoc(value.__doc__ or "") + "\n"))
    return set(re.findall(r"^    \**(\w+)(?: \(.*?\))?:\s", sections, re.MULTILINE))


def arguments_of(function):
    return {name for name in inspect.signature(function).parameters if name not in ("self", "cls") and name[0] != "_"}


def methods_shown(cls, options):
    names = options.get("members", vars(cls)) or ()
    hidden = [pattern.removeprefix("!") for pattern in options.get("filters", ["!^_"])]
    methods = {name: getattr(cls, name) for name in names if not any(re.search(pattern, name) for pattern in hidden)}
    return {name: method for name, method in methods.items() if inspect.isroutine(method) and method.__doc__}


def undescribed(value, options):
    """The arguments that the reference shows for a function or a class, and that no docstring describes."""
    if inspect.isfunction(value):
        passed_on = described_in(callbacks.CheckpointCallback) if value is callbacks.install else set()
        return sorted(arguments_of(value) - described_in(value) - passed_on)
    if not inspect.isclass(value) or value in INTERFACES or Protocol in value.__bases__:
        return []
    wanted, described = set(), described_in(value)
    if hasattr(value, "__struct_fields__") or dataclasses.is_dataclass(value):
        wanted = arguments_of(value)
    elif "__init__" in vars(value) and options.get("merge_init_into_class", True):
        wanted = arguments_of(value.__init__)
        described |= described_in(value.__init__)
    missing = sorted(wanted - described)
    for name, method in methods_shown(value, options).items():
        missing += [f"{name}({argument})" for argument in sorted(arguments_of(method) - described_in(method))]
    return missing


@pytest.mark.parametrize("package", [mindformers_ckpt, callbacks, offline], ids=lambda package: package.__name__)
def test_every_public_name_is_listed(package):
    listed = {(path.rpartition(".")[2], id(pkgutil.resolve_name(path))) for path in ENTRIES}
    assert [name for name in package.__all__ if (name, id(getattr(package, name))) not in listed] == []


@pytest.mark.parametrize("path", ENTRIES)
def test_every_argument_is_described(path):
    assert undescribed(pkgutil.resolve_name(path), ENTRIES[path]) == []


def test_every_page_is_in_the_navigation():
    pages = [str(page.relative_to(REPO / "docs")) for page in (REPO / "docs").rglob("*.md")]
    assert sorted(re.findall(r'"([\w/-]+\.md)"', (REPO / "zensical.toml").read_text())) == sorted(pages)
