"""Starts the processes that run on the stand-in card."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mindformers_ckpt import open_checkpoint
from tests.runtimes.ascend.pipeline import whole
from tests.support.environments import mindformers_path
from tests.support.paths import REPO
from tests.support.processes import environment, msrun

pytestmark = pytest.mark.slow


def python(*arguments, folder=REPO, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment(**variables), capture_output=True, text=True)


def check(done):
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def test_the_tests_on_the_card_pass(card_variables, tmp_path):
    arguments = "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests", "tests/runtimes/ascend/on_card"
    assert " passed" in check(python("-m", "pytest", *arguments, **card_variables))


def test_host_code_that_touches_card_memory_faults(card_variables):
    program = """if True:
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        cann, address = ctypes.CDLL("libascendcl.so"), ctypes.c_void_p()
        assert cann.aclrtSetDevice(0) == cann.aclrtMalloc(ctypes.byref(address), ctypes.c_size_t(8), 0) == 0
        ctypes.string_at(address, 1)
    """
    assert python("-c", program, **card_variables).returncode == -signal.SIGSEGV


def test_an_overlapped_save_is_finished_at_exit(card_variables, root):
    program = """if True:
        import sys
        from mindformers_ckpt import Checkpointer
        from tests.runtimes.ascend.pipeline import Rank
        rank, ckpt = Rank(), Checkpointer(sys.argv[1], overlap=True)
        ckpt.save(1, rank.stages, rank.optimizer)
    """
    check(python("-c", program, root, **card_variables))
    assert open_checkpoint(root).read("layers.3.weight").tobytes() == whole("layers.3.weight", 0).tobytes()


def test_a_pinned_host_tensor_is_copied_at_once(card_variables):
    """This has a process of its own, because MindSpore never frees what it has pinned."""
    program = """if True:
        import mindspore as ms, numpy as np
        from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
        offloaded = ms.mint.empty((1 << 20,), dtype=ms.uint8, device="CPU", pin_memory=True)
        offloaded.asnumpy()[:] = 7
        buffer = np.zeros(1 << 20, np.uint8)
        MindSporeTransfer().overlapped_copy().begin([offloaded], [buffer])
        assert (buffer == 7).all()
    """
    check(python("-c", program, **card_variables))


def test_a_save_of_arrays_opens_no_card(card_variables, root):
    program = """if True:
        import sys, mindspore, numpy as np
        from mindformers_ckpt import Checkpointer
        from tests.runtimes.ascend.stand_in.controls import card
        with Checkpointer(sys.argv[1], local=sys.argv[2]) as ckpt:
            ckpt.save(1, arrays := {"w": np.ones(1 << 20)}).wait()
            ckpt.resume(arrays)
        assert card.opened() == []
    """
    check(python("-c", program, root, root.with_name("memory"), **card_variables))


def test_a_job_under_install_resumes_on_other_stages(card_variables, tmp_path):
    paths = os.pathsep.join(map(str, (REPO, mindformers_path("2.1.0"))))
    variables = {**card_variables, "PYTHONPATH": paths, "LOCAL_DEFAULT_PATH": str(tmp_path), "HOME": str(tmp_path)}
    assert "resumed bit for bit" in check(
        python("-m", "tests.runtimes.ascend.installed_job", folder=tmp_path, **variables)
    )


def test_the_selftest_finds_pinned_and_overlapped_copies(card_variables, root, tmp_path):
    command = ["python", "-m", "mindformers_ckpt.selftest", root, "--megabytes", 8]
    output = msrun(2, "--", command, tmp_path / "logs", **card_variables)[0]
    for line in ("on Ascend, 2 rank(s)", "Pinned copies: yes", "Overlapped copies: yes", "Everything works"):
        assert line in output
    assert not list(root.iterdir())


def test_four_ranks_save_and_load_over_hccl(card_variables, tmp_path):
    for log in msrun(4, Path(__file__).with_name("hccl_job.py"), [tmp_path], tmp_path / "logs", **card_variables):
        assert log.count("verified:") == 6
