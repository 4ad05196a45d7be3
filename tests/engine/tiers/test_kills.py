"""Real processes are killed, with and without their hosts' memory.

`make tier-kill-test` runs 100 random kills, and `make tier-scale-test` runs 10 with 48 processes on 12 hosts.
"""

import json
import os
import random
import re
import time
from collections import Counter, defaultdict

import pytest

from tests.engine.tiers.cluster import Cluster, wait_until
from tests.engine.tiers.training_rank import FULL, FULL_EVERY, LAST_IN_UPLOAD

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("TIER_KILLS", "6"))
HOSTS = int(os.environ.get("TIER_HOSTS", "3"))
RANKS_ON_HOST = int(os.environ.get("TIER_RANKS_ON_HOST", "1"))
RANKS = HOSTS * RANKS_ON_HOST
SHAPE = 4 * RANKS * (RANKS + 1), max(256, 16384 * 9 // RANKS**2)  # its rows divide evenly, also with one more rank


@pytest.fixture
def cluster(tmp_path):
    with Cluster(HOSTS, tmp_path) as hosts:
        yield hosts


def start(cluster, life, placement, **settings):
    settings |= {"life": life, "root": str(cluster.folder / "root"), "shape": SHAPE}
    cluster.start("tests.engine.tiers.training_rank", placement, **settings)


def events(cluster, life, event):
    log = cluster.folder / "events.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [one for one in map(json.loads, lines) if (one["life"], one["event"]) == (life, event)]


def last(cluster, life, *kinds):
    return max((one["step"] for kind in kinds for one in events(cluster, life, kind)), default=0)


def await_events(cluster, life, event, count):
    wait_until(lambda: len(events(cluster, life, event)) >= count or cluster.has_failed())
    assert not cluster.has_failed(), cluster.errors()
    return events(cluster, life, event)


def newest_surviving(cluster):
    """By the names of folders alone, with none of the library's code."""
    ranks, sizes = defaultdict(set), {}
    for part in (part for local in cluster.locals for part in local.glob("*/step-*")):
        step, attempt, rank = re.fullmatch(r"step-(\d+)-(\w+)-rank-(\d+)", part.name).groups()
        ranks[int(step), attempt].add(rank)
        if rank == "0":
            manifest = json.loads((part / "manifest.json").read_text())
            sizes[int(step), attempt] = manifest["body"]["summary"]["world_size"]
    in_root = int((cluster.folder / "root" / "latest_checkpointed_iteration.txt").read_text())
    return max([in_root, *(save[0] for save in sizes if len(ranks[save]) == sizes[save])])


def safe_from_the_loss_of_a_host(cluster, life):
    """The last step that was copied, or the uploaded one while a later save overwrites that."""
    copied, started = last(cluster, life, "copied"), last(cluster, life, "started")
    uploaded = started - (LAST_IN_UPLOAD - FULL)
    is_overwritten = copied < started and started % FULL_EVERY == LAST_IN_UPLOAD
    return uploaded if is_overwritten and uploaded > last(cluster, life, "resumed") else copied


def test_ranks_come_back_anywhere_and_each_loss_costs_no_more_than_it_must(cluster):
    def resumed(life, placement, last_step):
        start(cluster, life, placement, last_step=last_step)
        cluster.finish()
        (seen,) = {(one["step"], one["tier"]) for one in events(cluster, life, "resumed")}
        return seen

    start(cluster, 0, [0, 1, 2], last_step=4, dying_rank=1)
    wait_until(cluster.has_failed)
    cluster.kill()
    assert last(cluster, 0, "copied") == 3 and list(cluster.locals[1].glob("*/draft-*/*")), cluster.errors()
    cluster.replace(0)  # whose part of step 4 was being copied
    assert resumed(1, [0, 1, 2], 8) == (3, "peer")
    assert resumed(2, [2, 2, 0, 1], 9) == (8, "peer")
    cluster.replace(0)
    cluster.replace(1)
    assert resumed(3, [0, 1, 2], 0) == (6, "root")


def test_random_kills_resume_exactly_from_the_newest_step_that_survives(cluster):
    chance, tiers, kinds = random.Random(17), Counter(), ("process", "all", "host", "host", "host and partner")
    placement, expected, least, kind = sorted([*range(HOSTS)] * RANKS_ON_HOST), 0, 0, None
    for life in range(KILLS + 1):
        start(cluster, life, placement)
        (seen, *others) = await_events(cluster, life, "resumed", len(placement))
        assert all(other == seen for other in others)
        assert seen["step"] == expected >= least
        if life:
            assert {"event": "started", "life": seen["seed"][0], "step": expected} in events(
                cluster, seen["seed"][0], "started"
            )
            tiers[kind, seen["tier"]] += 1
        await_events(cluster, life, "started" if life else "uploaded", 1)
        await_events(cluster, life, "started", len(placement) * chance.randrange(FULL_EVERY))
        time.sleep(chance.uniform(0, 0.6))
        assert not cluster.has_failed(), cluster.errors()
        if (kind := kinds[life % len(kinds)]) == "process":
            chance.choice(cluster.processes).kill()
            time.sleep(0.05)
        cluster.kill()
        ring, first = list(dict.fromkeys(placement)), chance.randrange(HOSTS)
        for offset in range({"host": 1, "host and partner": 2}.get(kind, 0)):
            cluster.replace(ring[(first + offset) % HOSTS])
        survivors = max(last(cluster, life, "copied", "committed"), expected)
        promised = {"host": safe_from_the_loss_of_a_host(cluster, life), "host and partner": 0}.get(kind, survivors)
        least = max(last(cluster, life, "uploaded"), promised)
        expected = newest_surviving(cluster)
        if chance.random() < 0.5:
            placement = [host for host in chance.sample(range(HOSTS), HOSTS) for _ in range(RANKS_ON_HOST)]
            placement += [chance.randrange(HOSTS)] * chance.randrange(2)
    network = "in network namespaces" if cluster.is_isolated else "on loopback"
    print(f"{KILLS} kills of {RANKS} ranks on {HOSTS} hosts {network}. Resumed from: {sorted(tiers.items())}")
