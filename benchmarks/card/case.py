"""Running the contenders in turn, each in a fresh process, and setting their figures against the targets."""

import sys
from statistics import median
from subprocess import TimeoutExpired

from benchmarks.launching import run_with_torch
from benchmarks.tables import at_least, at_most

CONTENDERS = {
    "machine": ["machine"],
    "ours": ["ours"],
    "DCP-thread": ["dcp", "thread"],
    "DCP-process": ["dcp", "process"],
    "torch-checkpointing": ["torch_checkpointing_peer"],
}
PEERS = list(CONTENDERS)[2:]


def measure(name, workload, folder, repeats):
    """A contender that does not run leaves its column empty, and says why."""
    module, *options = CONTENDERS[name]
    try:
        return run_with_torch(f"benchmarks.card.{module}", workload, folder, repeats, *options)
    except (RuntimeError, TimeoutExpired) as error:
        print(f"{name} did not run. {error}", file=sys.stderr, flush=True)
        return {}


def table(workload, results):
    figures = {name: {key: median(values) for key, values in results.get(name, {}).items()} for name in CONTENDERS}
    ours, machine, is_small = figures["ours"], figures["machine"], workload.startswith("small")
    for kind in ("write", "read"):
        machine[kind] = min((value for key, value in machine.items() if key.startswith(f"{kind}/")), default=None)
    rows = [["Measure", "Ours", *PEERS, "Machine", "Result"]]

    def add(title, own, theirs=None, times=None, limit=None, share=None, also=()):
        peers = [figures[name].get(theirs) for name in PEERS]
        dcp = [seconds for seconds in peers[:2] if seconds is not None]
        verdicts = [at_least(min(dcp) / ours[own], times, "DCP")] if dcp and ours.get(own, 0) > 0 else []
        if share and machine.get(limit) and own in ours and not is_small:
            verdicts.append(at_least(machine[limit] / ours[own], share, "the limit's rate"))
        if own in ours or any(peers):
            rows.append([title, ours.get(own), *peers, machine.get(limit), "; ".join([*verdicts, *also])])

    def bounded(own, other, target, what):
        return [at_most(ours[own] / other, target, what)] if own in ours and other else []

    near_the_copy = [] if is_small else bounded("stall", machine.get("to_host"), 1.1, "the pinned copy")
    add("Stall", "stall", "stall", 3 if is_small else None, "to_host", also=near_the_copy)
    for prefix, way in (("overlap_", "overlap=True"), ("callback_", "the callback")):
        if not is_small:
            add(f"Stall, {way}", f"{prefix}stall", also=bounded(f"{prefix}stall", 0.015, 1, "15 ms"))
    waits = bounded("overlap_item_wait", 0.005, 1, "5 ms")
    add("Longest loss.item() during a save, overlap=True", "overlap_item_wait", "item_wait", also=waits)
    for kind, times in () if is_small else (("long", 3), ("short", 2)):
        add(f"One {kind} step", f"{kind}_step")
        add(f"Time lost, {kind} steps", f"lost_{kind}")
        add(f"Time lost, {kind} steps, overlap=True", f"overlap_lost_{kind}", f"lost_{kind}", times)
        add(f"Time lost, {kind} steps, the callback", f"callback_lost_{kind}", f"lost_{kind}", times)
    for own in ("background", "blocking"):
        add(f"Durable save, {own}", own, own, 3 if is_small else 2, "write", 0.7)
    add("Durable save, overlap=True", "overlap_background")
    add("The same, and the last step pruned", "overlap_pruning")
    add("Load", "load", "load", 10 if is_small else None, "read", 0.7)
    for title, own in (("stall", "stall"), ("durable", "background")):
        steady = bounded(f"first_{own}", ours.get(own), 1.2, "a steady one")
        add(f"First save, {title}", f"first_{own}", f"first_{own}", also=steady)
    return rows
