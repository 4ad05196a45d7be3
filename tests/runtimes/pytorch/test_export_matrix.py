"""Each kind of model, tuned in each way, resumes and exports at the first try with the same logits.

A seeded sample runs by default. `EXPORT_CELLS=all` runs every cell, and `EXPORT_SEED` draws another sample.
"""

import os
import random
from functools import cache

import pytest

from tests.runtimes.pytorch.export_matrix import KINDS, all_cells, publish, round_trip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sample():
    """Every way of tuning meets the tied decoder in both kinds of step. The other cells are drawn."""
    cells, count = all_cells(), os.environ.get("EXPORT_CELLS", "120")
    if count == "all":
        return cells
    others = [cell for cell in cells if cell.kind != "tied llama"]
    drawn = random.Random(int(os.environ.get("EXPORT_SEED", "0"))).sample(others, int(count))
    return [cell for cell in cells if cell.kind == "tied llama" or cell in drawn]


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda kind: publish(KINDS[kind], tmp_path_factory.mktemp("base")))


@pytest.mark.parametrize("cell", sample(), ids=str)
def test_a_round_trip_keeps_the_logits(base_of, tmp_path, cell):
    round_trip(cell, base_of(cell.kind), tmp_path)
