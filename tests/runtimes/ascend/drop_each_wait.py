"""`make drop-waits`: removes each wait of the device path in turn, from a copy, and expects a test to fail."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.runtimes.ascend.stand_in.building import build
from tests.support.paths import REPO
from tests.support.processes import environment

_WAIT = "_wait_for_copies(ranges[0].tensor)"
# What is dropped: the file, its text, what takes its place, and the tests that should notice.
WAITS = {
    "after a batch of copies": (
        "runtimes/mindspore/device_copies.py",
        f"{_WAIT}\n    except",
        "pass\n    except",
        "test_copies.py",
    ),
    "after an interrupted batch": (
        "runtimes/mindspore/device_copies.py",
        f"{_WAIT}\n        raise",
        "raise",
        "test_interrupts.py",
    ),
    "that shows a kernel's fault": (
        "runtimes/mindspore/device_copies.py",
        "ms.from_numpy(np.empty(1, np.int32)).copy_(_word_on_card())",
        "pass",
        "test_failures.py",
    ),
    "before the card's sums are tried": (
        "runtimes/mindspore/device_overlap.py",
        "device_copies.wait_for_card()  #",
        "pass  #",
        "test_failures.py",
    ),
    "for the step and the sums, before other threads read": (
        "runtimes/mindspore/device_overlap.py",
        "device_copies.wait_for_card()\n",
        "pass\n",
        "test_overlap.py",
    ),
    "of the optimizer, at its hook": (
        "runtimes/mindspore/runtime.py",
        "            hook()",
        "            pass",
        "test_overlap.py",
    ),
    "of the fence": ("engine/save/snapshot.py", "unfinished.has_ended.wait()", "True", "test_overlap.py"),
    "of the writer": ("engine/save/snapshot.py", "\n        unfinished.finish()\n", "\n", "test_overlap.py"),
}


def run_tests(folder, variables, *tests):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "--timeout=120",
        *(f"tests/runtimes/ascend/on_card/{t}" for t in tests),
    ]
    env = environment(**variables | {"PYTHONPATH": str(folder)})
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def main():
    unnoticed = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = build(folder / "cann")
        for part in ("mindformers_ckpt", "tests"):
            shutil.copytree(REPO / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(REPO / "pyproject.toml", folder)
        intact = run_tests(folder, variables, *sorted({tests.partition("::")[0] for *_, tests in WAITS.values()}))
        assert intact.returncode == 0, intact.stdout
        for title, (file, text, replacement, tests) in WAITS.items():
            path = folder / "mindformers_ckpt" / file
            source = path.read_text()
            assert source.count(text) == 1, f"{file} has changed, so the wait {title} has to be described again"
            path.write_text(source.replace(text, replacement))
            done = run_tests(folder, variables, tests)
            path.write_text(source)
            failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
            crash = f"the tests died of signal {-done.returncode}" if done.returncode < 0 else None
            verdict = crash or (failures[0][:140] if done.returncode == 1 and failures else None)
            unnoticed += verdict is None
            print(f"Without the wait {title}: {verdict or 'NO TEST FAILED'}", flush=True)
    return unnoticed


if __name__ == "__main__":
    sys.exit(main())
