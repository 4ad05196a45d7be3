"""This library on a bucket. A save is timed until it is committed, with its snapshot if it takes one."""

from benchmarks import workloads
from benchmarks.contenders.bucket_measuring import measure
from mindformers_ckpt import Checkpointer, load_checkpoint


def build(variant, specs, url):
    arrays = {spec.name: workloads.values(spec, number).copy() for number, spec in enumerate(specs)}
    parts = [{spec.name: arrays[spec.name] for spec in specs if spec.is_state == wanted} for wanted in (False, True)]
    model, optimizer, checkpointer = parts[0], parts[1] or None, Checkpointer(url)
    return (
        arrays[specs[-1].name],
        lambda step: checkpointer.save(step, model, optimizer, blocking=variant == "blocking").wait(),
        lambda step: load_checkpoint(url, model, optimizer),
        lambda step: (checkpointer.root / f"iteration_{step:08d}").delete(),
    )


if __name__ == "__main__":
    measure(build)
