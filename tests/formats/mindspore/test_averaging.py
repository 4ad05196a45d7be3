"""Averaging the saves of a graph-mode job."""

import numpy as np
import pytest

from mindformers_ckpt import CheckpointNotFoundError, offline, open_checkpoint
from tests.formats.mindspore.values import JOBS, WEIGHTS, values

JOB = JOBS / "dp2_tp2" / "checkpoint"


@pytest.mark.parametrize("choice", [{"last": 2}, {"steps": [2, JOB / "rank_1" / "toy_rank_1-2_2.ckpt"]}])
def test_the_mean_of_two_saves(tmp_path, choice):
    assert offline.average(JOB, tmp_path / "mean", **choice).step == 4
    reader = open_checkpoint(tmp_path / "mean")
    np.testing.assert_equal({n: reader.read(n) for n in reader.names()}, {n: values(n, 3) for n in WEIGHTS})


def test_too_few_saves(tmp_path):
    with pytest.raises(CheckpointNotFoundError, match="only 2 saves"):
        offline.average(JOB, tmp_path / "mean", last=3)
