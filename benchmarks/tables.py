"""From samples to tables of medians, ratios and verdicts."""

from statistics import median

from benchmarks import workloads
from benchmarks.contenders.in_step import TARGETS

PEERS = ("MindFormers", "DCP", "Orbax")
MEMORY_BUDGET = 256 << 20


def show(rows):
    cells = [[f"{cell:.3g} s" if isinstance(cell, float) else str(cell or "") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in [cells[0], ["-" * width for width in widths], *cells[1:]]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)


def at_least(ratio, target, what):
    verdict = "" if target is None else f" (target {target:g}x: {'met' if ratio >= target else 'MISSED'})"
    return f"{ratio:.2f}x {what}{verdict}"


def at_most(ratio, target, what):
    return f"{ratio:.2f}x {what} (target at most {target:g}x: {'met' if ratio <= target else 'MISSED'})"


def megabytes(nbytes):
    return f"{nbytes / 1e6:.3g} MB" if nbytes < 1e9 else f"{nbytes / 1e9:.3g} GB"


def medians(results):
    table = {name: {measure: median(values) for measure, values in own.items()} for name, own in results.items()}
    for own in table.values():
        if "blocking" in own:  # everyone gets the better of its two ways
            own["durable"] = min(own["blocking"], own["background"])
    return table


def one_process(workload, results):
    table, is_small = medians(results), workload.startswith("small")
    ours, machine = table["ours"], table["machine"]
    nbytes = sum(spec.nbytes for spec in workloads.parse(workload))
    rows = [["Measure", "Ours", *PEERS, "Machine", "with hashing", "Result"]]

    def add(title, measure, limit=None, target=None, rivals=PEERS, theirs=None, also=()):
        peers = {name: table[name].get(theirs or measure) for name in PEERS}
        known = [peers[name] for name in rivals if peers[name] is not None]
        best = "the best peer" if rivals == PEERS else " or ".join(rivals)
        verdicts = [at_least(min(known) / ours[measure], target, best)] if known and ours[measure] > 0 else []
        limits = machine.get(limit), machine.get(f"{limit}_hashed")
        rows.append([title, ours[measure], *peers.values(), *limits, "; ".join([*verdicts, *also])])

    if is_small:
        add("Stall, steady", "stall", "memcpy", 3)
    else:
        add(
            "Stall, steady",
            "stall",
            "memcpy",
            2,
            PEERS[:1],
            also=[
                at_most(ours["stall"] / machine["memcpy"], 1.15, "memcpy"),
                f"{ours['stall'] / machine['threaded_memcpy']:.2f}x a threaded one",
            ],
        )
        add("Stall, overlap=True", "overlap_stall", None, 10, PEERS[:2], theirs="stall")
    add("Stall, first save", "first_stall")
    add("Stall, first save after prepare()", "prepared_stall", rivals=())
    add("Stall, steady, in the callback", "callback_stall", rivals=())
    add("Callback step that does not save", "callback_idle", rivals=())
    add("Training time lost", "lost")
    add("Of that, waiting for the GIL", "gil")
    if not is_small:
        add("Training time lost, overlap=True", "overlap_lost", theirs="lost")
    if is_small:
        add("Durable save, the better way", "durable", "write", 2)
    else:
        to_limit = [
            at_least(machine["write"] / ours["durable"], 0.85, "the limit"),
            at_least(machine["write_hashed"] / ours["durable"], None, "the limit with hashing"),
        ]
        add("Durable save, the better way", "durable", "write", 1, also=to_limit)
        write = min(seconds for name, seconds in ours.items() if name.startswith("turn_write/"))
        verdict = at_least(write / ours["turn_save"], 0.85, "the limit")
        rows.append(["Blocking save, in turn with the limit", ours["turn_save"], *[""] * 3, write, "", verdict])
    add("Durable save, in the background", "background", "write")
    for cache in ("warm", "cold"):
        add(f"Load, {cache}", f"load_{cache}", f"read_{cache}", 10 if is_small else 1.3)
    peers = [megabytes(table[name]["save_memory"]) for name in PEERS]
    rows.append(
        [
            "Extra memory, save",
            megabytes(ours["save_memory"]),
            *peers,
            "",
            "",
            at_most(ours["save_memory"] / nbytes, 1.1, "the state"),
        ]
    )
    for title, measure in (("blocking save", "blocking_memory"), ("load", "load_memory")):
        verdict = at_most(ours[measure] / MEMORY_BUDGET, 1, "the budget")
        rows.append([f"Extra memory, {title}", megabytes(ours[measure]), *[""] * 5, verdict])
    return rows


def four_ranks(results):
    ranks = results["msrun"]

    def slowest(measure):
        """The first round only warms up."""
        return median(map(max, zip(*(rank[measure][1:] for rank in ranks), strict=True)))

    def total(measure):
        return [sum(rank.get(measure, [])) for rank in ranks]

    ours, theirs, written = slowest("replicas/ours"), slowest("replicas/MindFormers"), total("written")
    evenness = at_most(max(written) * len(written) / sum(written), 1.05, "an even split on the busiest rank")
    rows = [["Measure", "Ours", *PEERS, "Only reading and hashing", "Result"]]
    rows.append(
        [
            "Durable save, 4 replicas",
            ours,
            theirs,
            *[""] * 3,
            f"{at_least(theirs / ours, 3, 'MindFormers')}; {evenness}",
        ]
    )
    for target in TARGETS:
        ours = slowest(f"{target}/ours")
        peers = [slowest(f"{target}/MindFormers"), *(median(results[name][target][1:]) for name in PEERS[1:])]
        read = sum(total(f"{target}/read")) / sum(total(f"{target}/needed"))
        # TP4 also cuts by columns, for which there is no target.
        reads = f"reads {read:.2f}x what it needs" if target == "TP4" else at_most(read, 1.1, "the bytes needed")
        rows.append(
            [
                f"Load PP2 x TP2 on {target}",
                ours,
                *peers,
                slowest(f"{target}/limit"),
                f"{at_least(min(peers) / ours, 2, 'the best peer')}; {reads}",
            ]
        )
    rows.append(["One collective", slowest("collective"), *[""] * 5])
    return rows


def at_scale(results):
    table = medians(results)
    ours, theirs = table["ours"], table.get("MindFormers", {})
    rows = [["Measure", "Ours", "MindFormers", "Result"]]
    for title, measure, target in [
        ("Plan and manifest", "plan", 30),
        ("Size of the index", "index_bytes", 50),
        ("Open it and plan one rank's load", "open", 30),
        ("Peak memory", "peak_memory", None),
        ("Bytes that a rank exchanges to plan", "exchanged", None),
        ("Rendering metadata.json, in the background", "render", None),
        ("Size of metadata.json", "render_bytes", None),
        ("Commit, once all receipts are in", "commit", None),
    ]:
        values = [own.get(measure) for own in (ours, theirs)]
        verdict = at_least(values[1] / values[0], target, "MindFormers") if values[1] else ""
        rows.append([title, *(megabytes(value) if isinstance(value, int) else value for value in values), verdict])
    calls = ", ".join(
        f"{count} {name.removeprefix('calls/')}" for name, count in ours.items() if name.startswith("calls/")
    )
    return [*rows, ["File operations of that commit and its clean-up", "", "", calls]]
