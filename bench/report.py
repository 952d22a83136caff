"""Prints one run's times as a table of speed-ups over eager PyTorch, and draws them if given a file.

Usage: python report.py RUN.json [CHART.svg]
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

COLUMNS = ("ShapeScript", "torch.compile", "JAX", "ONNX Runtime")


def draw(speedups: dict[str, dict[str, float]], path: str) -> None:
    from matplotlib import pyplot, rcParams, ticker

    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 6), layout="constrained")
    for rival, marker in zip(COLUMNS, "os^x", strict=True):
        points = [(row[rival], i) for i, row in enumerate(speedups.values()) if rival in row]
        axes.scatter(
            [x for x, _ in points],
            [y for _, y in points],
            label=rival,
            marker=marker,
            s=70 if rival == COLUMNS[0] else 22,
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", xlabel="times as fast as eager PyTorch", yticks=range(len(speedups)), yticklabels=list(speedups)
    )
    axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    run = json.loads(Path(sys.argv[1]).read_text())
    peaks, speedups, times, needs = {}, defaultdict(dict), {}, {}
    for entry in run["benchmarks"]:
        if entry["group"] == "peak":
            peaks |= {unit: amount / entry["stats"]["min"] for unit, amount in entry["extra_info"].items()}
        elif (rival := entry["extra_info"]["rival"]) in COLUMNS:
            speedups[entry["group"]][rival] = entry["extra_info"]["speedup"]
            if rival == "ShapeScript":
                times[entry["group"]], needs[entry["group"]] = entry["stats"]["median"], entry["extra_info"]
    print(f"Peaks: {peaks['multiply_adds'] / 1e9:.0f} G multiply-adds/s, {peaks['bytes'] / 1e9:.0f} GB/s\n")
    print(f"| Workload | Time, µs | Share of peak | {' | '.join(COLUMNS)} |\n|---|{'--:|' * (2 + len(COLUMNS))}")
    for name, row in speedups.items():
        ours = times[name]
        share, unit = max((needs[name][unit] / ours / peak, unit) for unit, peak in peaks.items())
        bound = f"{share:.0%} {'memory' if unit == 'bytes' else 'FMA'}" if share > 0.05 else ""
        best = max(row.values())
        cells = [("**{:.2f}**" if row[r] == best else "{:.2f}").format(row[r]) if r in row else "" for r in COLUMNS]
        print(f"| `{name}` | {ours * 1e6:,.0f} | {bound} | {' | '.join(cells)} |")
    if sys.argv[2:]:
        draw(speedups, sys.argv[2])


if __name__ == "__main__":
    main()
