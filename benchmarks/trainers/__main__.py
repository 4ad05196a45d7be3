"""Time saves and resumes in a real trainer on the CPU, and loads of a DCP folder. Run it where the peers are installed.

A job trains in spells of equal length, and saves after each. The time lost to a save is how much longer a spell takes
that follows one than a spell of a job that never saves, so it counts the writing in the background too. The first
save allocates, and is left out.

A resume is timed in a new process, with the files in the page cache, or with `--cold` on the disk. It is timed to the
end of the first step too, since a checkpointer may leave work to that: Trainer only maps its optimizer's file, and we
fault the first save's buffer in on another thread.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.contenders.measuring import evict, preload
from benchmarks.trainers import dcp_folder
from tests.integrations.forking import TORCHTITAN, Jobs

OURS = {"ours": {"async_save": True}, "ours, overlap": {"overlap": True}}


def spells(report, length):
    """The seconds from each save but the first to the next."""
    times = report["times"]
    return [times[str(step + length)] - times[str(step)] for step in range(2 * length, len(times) - length + 1, length)]


def torchtitan(arguments, contender, resume):
    """Its third mode needs pinned memory, and so a card."""
    job = {"sizes": {"n_layers": 4 * arguments.scale, "hidden_dim": 4096}, "steps": 1000, "ours": OURS.get(contender)}
    mode = "async" if contender == "DCP, async" else "disabled"
    section = {"interval": arguments.spell, "keep_latest_k": 2, "async_mode": mode}
    return job | {"checkpoint": section if contender else None}


def transformers(arguments, contender, resume):
    model = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 3 * arguments.scale}
    saving = {"save_steps": arguments.spell, "save_total_limit": 2} if contender else {"save_strategy": "no"}
    return {"model": model, "arguments": saving | {"max_steps": 1000}, "ours": OURS.get(contender), "resume": resume}


TRAINERS = {
    "torchtitan": (torchtitan, "torchtitan_job", ["DCP", "DCP, async", *OURS]),
    "transformers": (transformers, "trainer_job", ["Trainer", *OURS]),
}


def compare(arguments, scratch):
    describe, module, contenders = TRAINERS[arguments.case]
    last = (arguments.saves + 2) * arguments.spell
    resumed_at = last - arguments.spell + 1

    def run(contender, kill_at, resume=False):
        job = describe(arguments, contender, resume)
        return jobs.run(scratch / str(contender), arguments.ranks, **job, kill_at=kill_at)[0]

    def resume(contender):
        os.sync()
        (evict if arguments.cold else preload)(scratch / contender)
        report = run(contender, resumed_at, resume=True)
        assert report["first_step"] == resumed_at
        to_first_step = report["times"][str(resumed_at)] - report["began"]
        return report["load_seconds"], report.get("prepare_seconds", 0), to_first_step

    with Jobs(f"tests.integrations.{module}", TORCHTITAN) as jobs:
        usual = median(spells(run(None, last), arguments.spell))
        print(f"{arguments.case} on {arguments.ranks} rank(s): a spell without a save takes {usual:.2f} s\n")
        print("| Checkpointer | Lost to a save | Resume | Of that, preparing to save | Resume and first step |")
        print("|---|---|---|---|---|")
        for contender in contenders:
            lost = median(spells(run(contender, last), arguments.spell)) - usual
            seconds = map(median, zip(*(resume(contender) for _ in range(arguments.resumes)), strict=True))
            print(f"| {contender} | " + " | ".join(f"{one:.3f}" for one in (lost, *seconds)) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=[*TRAINERS, "dcp"])
    parser.add_argument("--scale", type=int, default=2, help="each unit is about 150 MB of weights and moments")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--spell", type=int, default=3, help="the steps between saves")
    parser.add_argument("--saves", type=int, default=4, help="that are timed")
    parser.add_argument("--resumes", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache before each resume")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.folder) as folder:
        scratch = Path(folder).resolve()
        if arguments.case == "dcp":
            dcp_folder.compare(arguments.scale, scratch)
        else:
            compare(arguments, scratch)


if __name__ == "__main__":
    main()
