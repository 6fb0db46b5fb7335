"""Write the figures of ``build/bench.jsonl`` into the performance page, its chart and the README."""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
# A region names the benchmark files whose rows it shows; the README's, which names none, shows the headlines.
REGION = re.compile(r"(<!-- figures:?([^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADLINES = (
    "rank_slices",
    "`plan(...).receives(rank)`, 1,024 to 48 ranks, rows to columns",
    "prepared reshard, rows to columns, 1 MB",
    "float32 all_reduce, 64 MB",
    "reshard 2 GB, tp2 to tp4",
    "build and simulate vpp, 64 stages, 4 chunks, 1,024",
)
MPI_NAME = re.compile("MPICH|Open MPI|Intel MPI")
SCALES = {
    "requests": [(1, "requests")],
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "bytes": [(1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")],
}


def number(value):
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def amount(value, unit):
    size, name = next((scale for scale in SCALES[unit] if value >= scale[0]), SCALES[unit][-1])
    return f"{number(value / size)} {name}"


def against_the_fastest_mpi(rows):
    """One row for those that differ only in their MPI: the one where we compare worst.

    The machine drifts between runs, so the peers' own times cannot tell which is fastest, but their ratios to ours can.
    """
    alike = {}
    for row in rows:
        key = row["topic"], MPI_NAME.sub("", row["work"]), MPI_NAME.sub("", row["beside"])
        alike.setdefault(key, []).append(row)
    return [
        min(group, key=lambda row: row["ratio"] * (1 if row["at_most"] is None else -1)) for group in alike.values()
    ]


def table(rows):
    lines = ["| work | ours | beside | ratio | target |", "|---|---|---|---|---|"]
    for row in rows:
        if row["at_most"] is None:
            ratio, target = f"{number(row['ratio'])}x", f"{row['faster']:,}x" if row["faster"] else ""
        else:
            ratio, target = f"{number(row['ratio'])} of it", f"at most {row['at_most']:g}"
        if row.get("spread"):
            ratio += " ({} to {})".format(*map(number, row["spread"]))
        beside = f"{row['beside']}: {amount(row['peer'], row['unit'])}"
        target += "" if row["met"] else ", **missed**"
        lines.append(f"| {row['work']} | {amount(row['ours'], row['unit'])} | {beside} | {ratio} | {target} |")
    return "\n".join(lines)


def chart(rows, path):
    figure = Figure(figsize=(10, 1 + 0.24 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    colours = ["#4c78a8" if row["met"] else "#e45756" for row in rows]
    axes.barh(places, [row["ratio"] - 1 for row in rows], left=1, color=colours)
    axes.plot([row["faster"] for row in rows], places, "k|", markersize=12, label="target")
    axes.set_yticks(places, [f"{row['work']} / {row['beside']}" for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="times faster than the peer; red misses its target", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.legend()
    figure.savefig(path, dpi=100)


def main():
    measured = map(json.loads, (ROOT / "build" / "bench.jsonl").read_text().splitlines())
    rows = against_the_fastest_mpi({(row["topic"], row["work"], row["beside"]): row for row in measured}.values())

    def fill(region):
        topics = region[2].split()
        chosen = [row for topic in topics for row in rows if row["topic"] == topic]
        if not topics:
            chosen = [row for start in HEADLINES for row in rows if row["work"].startswith(start)]
        return f"{region[1]}\n{table(chosen)}\n\n{region[3]}" if chosen else region[0]

    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        page.write_text(REGION.sub(fill, page.read_text()))
    if between_ranks := [row for row in rows if row["topic"].startswith("mpi") and row["faster"]]:
        chart(between_ranks, ROOT / "docs" / "images" / "performance.png")


if __name__ == "__main__":
    main()
