"""Runs a module's SCENARIOS beside the real MindFormers, with hyper-parallel stubbed out."""

import contextlib
import importlib
import importlib.machinery
import json
import sys
import traceback
import types
from pathlib import Path


class Placeholder:
    def __init__(self, *args, **kwargs):
        pass


class StubModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in STUBS:
            STUBS[name] = type(name, (Placeholder,), {}) if name.lstrip("_")[0].isupper() else Anything()
        return STUBS[name]


class Anything:
    def __call__(self, *args, **kwargs):
        return self

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (Placeholder,), {}) if name[0].isupper() else self


STUBS = {"SkipDTensorDispatch": contextlib.nullcontext}


class StubFinder:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] == "hyper_parallel":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        pass


def main():
    sys.meta_path.insert(0, StubFinder())
    results = {}
    for scenario in importlib.import_module(f"tests.compat.inside.{sys.argv[1]}").SCENARIOS:
        folder = Path(scenario.__name__).absolute()
        folder.mkdir()
        try:
            results[scenario.__name__] = {"value": scenario(folder)}
        except Exception:
            results[scenario.__name__] = {"traceback": traceback.format_exc()}
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
