"""Real processes that die while they save to a real server. `make kill-test` runs 200 kills on each."""

import multiprocessing
import os
import random
import signal
import time

import pytest

from mindformers_ckpt import Checkpointer, load_checkpoint, locate
from tests.engine.save import saving_forever
from tests.support.buckets import strays_in
from tests.support.servers import fresh_url

KILLS = int(os.environ.get("KILLS", 8))


def run(url, options, *arguments):
    root = locate(url, storage_options=options)
    saving_forever.run(root, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["minio", "rclone", "azurite", "gcs"])
def test_no_acknowledged_save_is_lost_to_sigkill(servers, server, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mindformers_ckpt.checkpointer"])  # so that each job starts at once
    url, options = fresh_url(servers(server).scheme), servers(server).options()
    root, rng, log, in_mid_save = locate(url, storage_options=options), random.Random(0), tmp_path / "log", 0
    log.touch()
    ready = context.Event()
    for kill in range(KILLS):
        before, job = log.read_text(), context.Process(target=run, args=(url, options, log, kill, ready))
        job.start()
        # Each job gets a save through, well before the last one's lease would have lapsed.
        deadline = time.monotonic() + 30
        while log.read_text() == before:
            assert job.is_alive() and time.monotonic() < deadline
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.6))
        job.kill()
        job.join()
        assert job.exitcode == -signal.SIGKILL
        in_mid_save += any("marker" in name for name in root.files())
        weights, moments = saving_forever.state(-1)
        load_checkpoint(root, weights, moments)  # only reads, so that the next job meets every leftover
        (value,) = {float(edge) for array in (weights | moments).values() for edge in (array.min(), array.max())}
        assert value >= int(log.read_text().split()[-1])
    print(f"\n{KILLS} kills, {in_mid_save} in mid-save; {len(log.read_text().split())} acknowledged saves, none lost")
    assert in_mid_save > KILLS / 5
    Checkpointer(root).close()
    assert not strays_in(root)
