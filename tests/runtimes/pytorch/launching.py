"""Real ranks under torchrun, with gloo on the loopback interface."""

import subprocess
import sys

from tests.support.paths import REPO
from tests.support.processes import environment, free_port


def torchrun(workers, *arguments, timeout=400):
    """Return the workers' output. Fails unless all succeed."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", *map(str, arguments)),
    ]
    variables = environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    with subprocess.Popen(command, cwd=REPO, env=variables, stdout=-1, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output = job.communicate(timeout=timeout)[0]
        finally:
            job.terminate()  # which torchrun passes on to its workers
    assert job.returncode == 0, output[-12_000:]
    return output
