"""Draws the chart in docs/performance.md from the samples on standard input. Runs in the peers' environment."""

import json
import sys

from matplotlib.figure import Figure

from benchmarks.tables import PEERS, medians

CASES = {"large:1": "1 GB transformer", "small:10000": "10,000 tensors of 16 KB"}
MEASURES = {"stall": ("stall", "memcpy"), "durable": ("durable save", "write"), "load_warm": ("warm load", "read_warm")}


def main():
    results, names = json.load(sys.stdin), ["ours", *PEERS]
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for row, (case, title) in zip(figure.subplots(2, 3, sharey=True), CASES.items(), strict=True):
        table = medians(results[case])
        for axes, (measure, (label, limit)) in zip(row, MEASURES.items(), strict=True):
            bars = axes.barh(names, [table[name][measure] for name in names], color=["#1f6fb2"] + ["#b5bcc4"] * 3)
            axes.bar_label(bars, fmt="%.3g s", padding=3, fontsize=9, bbox={"color": "white", "pad": 0.5})
            axes.axvline(table["machine"][limit], color="black", linestyle=":", linewidth=1, zorder=0)
            axes.set(title=f"{title}: {label}", xticks=[], xmargin=0.22, ylim=(3.6, -0.6))
            axes.title.set_fontsize(10)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Shorter is better. The dotted line is the machine's limit.", fontsize=9)
    figure.savefig(sys.argv[1], dpi=100)


if __name__ == "__main__":
    main()
