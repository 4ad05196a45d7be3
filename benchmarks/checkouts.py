"""Running several versions of the library in one process, so that they take turns at the same model."""

import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

PACKAGE = "mindformers_ckpt"


class Checkout:
    """The library as it is in one folder. Finish every save before its turn ends, since a thread may import more."""

    def __init__(self, folder):
        self._folder, self._modules = str(Path(folder).resolve()), {}

    @contextmanager
    def in_use(self):
        others = _take_modules()
        sys.modules.update(self._modules)
        sys.path.insert(0, self._folder)
        try:
            library = import_module(PACKAGE)
            if Path(library.__file__).parents[1] != Path(self._folder):
                raise FileNotFoundError(f"{self._folder} is not a checkout of {PACKAGE}")
            yield library
        finally:
            sys.path.remove(self._folder)
            self._modules = _take_modules()
            sys.modules.update(others)


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == PACKAGE}
