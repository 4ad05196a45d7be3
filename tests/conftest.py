import logging
import sys
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from tests.support.servers import Server, keep_clients_on_loopback

# `make test` runs these in an environment of their own, which has PyTorch and NumPy 2 but no MindSpore.
collect_ignore = [] if find_spec("torch") else ["formats/pytorch", "integrations", "runtimes/pytorch"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
keep_clients_on_loopback()


@pytest.fixture(params=["zero-copy", "device"] if find_spec("mindspore") else ["numpy"])
def transfer_path(request, monkeypatch):
    """Runs a test through the CPU path, and through the path that an accelerator takes."""
    if request.param == "numpy":
        return request.param
    from mindformers_ckpt.runtimes.mindspore import transfer

    if request.param == "device":
        monkeypatch.setattr(transfer, "is_addressable", lambda: False)
    else:
        assert transfer.is_addressable()
    return request.param


@pytest.fixture(autouse=True)
def _retry_without_pauses(monkeypatch):
    from mindformers_ckpt.store import waiting

    monkeypatch.setattr(waiting, "PAUSES", (0,) * len(waiting.PAUSES))


@pytest.fixture(autouse=True)
def _seed_pytorch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture(autouse=True)
def _forget_implicit_checkpointers():
    """`save_checkpoint` keeps state for the life of the process."""
    yield
    if implicit := sys.modules.get("mindformers_ckpt.compat.open_roots"):
        implicit.loaded.clear()
        while implicit.Checkpointer.implicit:
            implicit.Checkpointer.implicit.popitem()[1].close(after_error=True)


@pytest.fixture(autouse=True)
def _restore_the_logger():
    """Callbacks turn the library's INFO lines on."""
    logger = logging.getLogger("mindformers_ckpt")
    level, handlers = logger.level, list(logger.handlers)
    logger.setLevel(logging.NOTSET)
    yield
    logger.setLevel(level)
    logger.handlers[:] = handlers


@pytest.fixture(scope="session")
def servers():
    """Gives the S3 server of a name, which starts when it is first asked for."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(Server(name)))
