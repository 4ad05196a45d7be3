"""Gives the stand-in cards their arithmetic as soon as a process has imported PyTorch."""

import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            self.kernels = runpy.run_path(str(Path(__file__).parents[1] / "kernels.py"))["install"]()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
