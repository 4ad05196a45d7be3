"""The procedure that every contender on a bucket goes through. Arguments: its variant, the workload, a URL, repeats."""

import sys
import time
from collections import defaultdict

from benchmarks import workloads
from benchmarks.contenders.measuring import peak_growth, report


def measure(build):
    """`build` returns the arrays, and calls that save and load them under a number and that delete such a save."""
    variant, workload, url, repeats = sys.argv[1:]
    specs, results = workloads.parse(workload), defaultdict(list)
    last, save, load, delete = build(variant, specs, url)
    expected = last.tobytes()

    def timed(name, action):
        wall, cpu = time.perf_counter(), time.process_time()
        action()
        results[name].append(time.perf_counter() - wall)
        results[f"{name}_cpu"].append(time.process_time() - cpu)

    memory = peak_growth(lambda: save(0))
    load(0)
    for number in range(1, int(repeats) + 1):
        delete(number - 1)
        timed("save", lambda: save(number))
        last[...] = 0
        timed("load", lambda: load(number))
        assert last.tobytes() == expected
    report({**results, "memory": memory})
