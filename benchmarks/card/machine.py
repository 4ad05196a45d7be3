"""The machine's limits for the job's bytes: pinned copies, and plain writes and reads with no checksum."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.card.procedure import CORES, Measures, timed
from benchmarks.card.training import HAS_CARD, raw_bytes
from benchmarks.contenders.machine import buffer, direct_flag
from mindformers_ckpt.store.buffers import align_up

CALL_BYTES = 64 << 20


def transfer(call, flags, path, data):
    descriptor = os.open(path, flags)
    done = 0
    while done < len(data):
        done += call(descriptor, [data[done : done + CALL_BYTES]], done)
    os.fsync(descriptor)
    os.close(descriptor)


def main():
    measures = Measures()
    job, samples = measures.job, measures.samples
    memory = buffer(job.nbytes)
    host = torch.from_numpy(memory).zero_()
    if HAS_CARD:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), 0))
    sources = [raw_bytes(tensor) for tensor in job.tensors.values()]
    pairs = list(zip(host[: job.nbytes].split([len(source) for source in sources]), sources, strict=True))
    for _ in measures.repeats():
        samples["to_host"].append(timed(lambda: [slot.copy_(source, non_blocking=True) for slot, source in pairs]))
        samples["to_card"].append(timed(lambda: [source.copy_(slot, non_blocking=True) for slot, source in pairs]))
    writing = os.O_WRONLY | os.O_CREAT | direct_flag(measures.folder)
    for files in {CORES, 2 * CORES}:  # each has a thread of its own
        size = align_up(-(-len(memory) // files))
        parts = {measures.folder / str(n): memory[n * size : (n + 1) * size] for n in range(files)}
        with ThreadPoolExecutor(files) as threads:

            def on_all(call, flags):
                list(threads.map(lambda path: transfer(call, flags, path, parts[path]), parts))

            for _ in measures.repeats():
                samples[f"write/{files}"].append(timed(lambda: on_all(os.pwritev, writing)))
                on_all(os.preadv, os.O_RDONLY)  # so that the timed read finds the page cache warm, as the loads do
                samples[f"read/{files}"].append(timed(lambda: on_all(os.preadv, os.O_RDONLY)))
                list(threads.map(os.unlink, parts))
    measures.report()


if __name__ == "__main__":
    main()
