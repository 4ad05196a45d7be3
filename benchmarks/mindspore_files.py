"""Loading a `.ckpt` file into a MindSpore model, side by side with `mindspore.load_checkpoint`.

    python -m benchmarks.mindspore_files --gigabytes 2.5 --folder DIR

MindSpore writes the file, with one tensor that is large enough to be cut into slices. Each contender runs in a fresh
process, on a model whose memory is already in place. `load_checkpoint` needs about three times the file's size in RAM.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.contenders.measuring import evict, peak_growth, preload

HIDDEN, LAYER_ROWS = 2048, 4096


def build(gigabytes, first_value):
    import mindspore as ms

    rows = round(gigabytes * 1e9 / 4 / HIDDEN)
    layers = rows * 3 // 4 // LAYER_ROWS
    model = ms.nn.Cell(auto_prefix=False)
    for number, length in enumerate([rows - layers * LAYER_ROWS] + [LAYER_ROWS] * layers):
        values = np.empty((length, HIDDEN), np.float32)
        values[:] = first_value * (number + np.arange(length)[:, None])
        model.insert_param_to_cell(f"w{number}", ms.Parameter(ms.Tensor(values), name=f"w{number}"))
    return model


def write(path, gigabytes, crc):
    import mindspore as ms

    ms.save_checkpoint(build(gigabytes, 1), str(path), crc_check=crc)


def measure(contender, path, gigabytes, crc, is_cold):
    import mindspore as ms

    from mindformers_ckpt import load_checkpoint

    model, seconds = build(gigabytes, 0), []
    load = {
        "mindformers_ckpt": lambda: load_checkpoint(path, model),
        "mindspore.load_checkpoint": lambda: ms.load_checkpoint(str(path), model, crc_check=crc),
    }[contender]

    def timed():
        start = time.perf_counter()
        load()
        seconds.append(time.perf_counter() - start)

    (evict if is_cold else preload)(path.parent)
    growth = peak_growth(timed)
    for number, weight in enumerate(model.get_parameters()):
        assert np.array_equal(weight.asnumpy()[:, -1], number + np.arange(weight.shape[0])), weight.name
    return seconds[0], growth


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2.5)
    parser.add_argument("--folder", help="where to write the file")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--crc", action="store_true", help="save with a CRC, which every contender then checks")
    parser.add_argument("--cold", action="store_true", help="read from the disk, not from the page cache")
    options = parser.parse_args()
    results = {"mindformers_ckpt": [], "mindspore.load_checkpoint": []}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        in_fresh_process(write, path := Path(folder, "model.ckpt"), options.gigabytes, options.crc)
        print(f"{path.stat().st_size / 1e9:.2f} GB, {'cold' if options.cold else 'warm'}, CRC: {options.crc}")
        for _ in range(options.rounds):
            for contender, runs in results.items():
                runs.append(in_fresh_process(measure, contender, path, options.gigabytes, options.crc, options.cold))
    medians = {contender: statistics.median(seconds for seconds, _ in runs) for contender, runs in results.items()}
    for contender, runs in results.items():
        ratio, megabytes = medians[contender] / medians["mindformers_ckpt"], max(growth for _, growth in runs) / 1e6
        print(f"{contender:26} {medians[contender]:6.2f} s  {ratio:5.1f}x  {megabytes:6.0f} MB beside the model")


if __name__ == "__main__":
    main()
