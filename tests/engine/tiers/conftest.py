import shutil

import pytest

from mindformers_ckpt import Checkpointer
from tests.engine.tiers.model import Model
from tests.support.ranks import run_ranks


class Site:
    """Jobs whose ranks are threads. Each of their hosts is a folder, and they talk over loopback."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "root"

    def local(self, host):
        return self.folder / f"host{host}"

    def run(self, placement, body, *, finishes=False, **options):
        """What `body(ckpt, model)` returned on each rank. Unless the job `finishes`, it leaves as a dead one does."""

        def rank(group):
            own = {"local": self.local(placement[group.rank]), "group": group, "timeout": 20} | options
            ckpt = Checkpointer(self.root, **own)
            try:
                result = body(ckpt, Model(group))
                ckpt.wait()
                ckpt.close(after_error=not finishes)
                return result
            finally:
                ckpt.close(after_error=True)

        return run_ranks(len(placement), rank)

    def train(self, placement, full=(), local=(), seed=0, resumes=True, **options):
        def body(ckpt, model):
            if resumes:
                ckpt.resume(*model.state)
            for step in sorted({*full, *local}):
                state = model.become([seed, step])
                ckpt.save(step, *state, extra={"seed": [seed, step]}, local_only=step not in full).wait()

        self.run(placement, body, **options)

    def resume(self, placement, **options):
        """The seed and step whose values all ranks got, and the tier. `report` is then rank 0's."""

        def body(ckpt, model):
            report = ckpt.resume(*model.state)
            assert report is None or (model.holds(report.extra["seed"]) and report.step == report.extra["seed"][1])
            return report

        reports = self.run(placement, body, **options)
        self.report = reports[0]
        (seen,) = {report and (*report.extra["seed"], report.tier) for report in reports}
        return seen

    def files(self, host, step="*", rank="*", name="*"):
        return sorted(self.local(host).glob(f"*/step-{step}-*-rank-{rank}/{name}"))

    def steps(self, host):
        return sorted({int(file.parent.name.split("-")[1]) for file in self.files(host)})

    def replace(self, host):
        shutil.rmtree(self.local(host))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
