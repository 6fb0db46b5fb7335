"""Write the figures of ``build/bench.jsonl`` into the performance page, its chart and the README.

Targets are for the project and not for its users, so they stay in the benchmarks' own output.
"""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
# A region names the benchmark files whose rows it shows; the README's, which names none, shows the headlines.
REGION = re.compile(r"(<!-- figures:?([^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADLINES = (  # how the work of each begins, and a part of what it stands beside
    ("`plan(...).receives(rank)`, 1,024 to 48 ranks, rows to columns", "torch"),
    ("prepared reshard, rows to columns, 1 MB", "Alltoallw"),
    ("float32 all_reduce, 64 MB", "Allreduce"),
    ("1 GB, DCP to Hugging Face", "torch"),
    ("split 92,160 tensors", "script"),
)
BUDGET = re.compile(r"the limit|--memory plus .*|\d+ Mi?B")  # what a row stands beside if that was not measured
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


def gain(row, ratio):
    """A row's ratio as the other's time, or memory, over ours."""
    return ratio if row["at_most"] is None else 1 / ratio


def against_the_fastest_mpi(rows):
    """One row for those that differ only in their MPI: the one where we compare worst.

    The machine drifts between runs, so the peers' own times cannot tell which is fastest, but their ratios to ours can.
    """
    alike = {}
    for row in rows:
        key = row["topic"], MPI_NAME.sub("", row["work"]), MPI_NAME.sub("", row["beside"])
        alike.setdefault(key, []).append(row)
    return [min(group, key=lambda row: gain(row, row["ratio"])) for group in alike.values()]


def comparison(row):
    better, worse = ("faster", "slower") if row["unit"] == "s" else ("less", "more")
    factor = gain(row, row["ratio"])
    ends = sorted(gain(row, end) ** (1 if factor >= 1 else -1) for end in row.get("spread") or ())
    spread = " ({} to {})".format(*map(number, ends)) if ends else ""
    times, verdict = (number(factor), better) if factor >= 1 else (number(1 / factor), f"**{worse}**")
    return f"level{spread}" if times == "1" else f"{times}x {verdict}{spread}"


def table(rows):
    lines = ["| Work | Ours | Beside | We are |", "|---|---|---|---|"]
    compared = {row["work"] for row in rows if not BUDGET.fullmatch(row["beside"])}
    for row in rows:
        ours = f"| {row['work']} | {amount(row['ours'], row['unit'])} |"
        if not BUDGET.fullmatch(row["beside"]):
            lines.append(f"{ours} {row['beside']}: {amount(row['peer'], row['unit'])} | {comparison(row)} |")
        elif row["work"] not in compared:
            lines.append(f"{ours} | |")
    return "\n".join(lines)


def chart(rows, path):
    figure = Figure(figsize=(10, 1 + 0.2 * len(rows)), layout="constrained")
    axes, places, gains = figure.subplots(), range(len(rows)), [gain(row, row["ratio"]) for row in rows]
    colours = ["#4c78a8" if factor >= 1 else "#e45756" for factor in gains]
    axes.barh(places, [factor - 1 for factor in gains], left=1, color=colours)
    axes.set_yticks(places, [row["work"] for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="our speed over the fastest MPI's; red is slower", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}x")
    figure.savefig(path, dpi=100)


def main():
    measured = map(json.loads, (ROOT / "build" / "bench.jsonl").read_text().splitlines())
    rows = against_the_fastest_mpi({(row["topic"], row["work"], row["beside"]): row for row in measured}.values())

    def fill(region):
        topics = region[2].split()
        chosen = [row for topic in topics for row in rows if row["topic"] == topic]
        if not topics:
            chosen = [
                row
                for work, peer in HEADLINES
                for row in rows
                if row["work"].startswith(work) and peer in row["beside"]
            ]
        return f"{region[1]}\n{table(chosen)}\n\n{region[3]}" if chosen else region[0]

    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        page.write_text(REGION.sub(fill, page.read_text()))
    on_mpi = [row for row in rows if row["topic"] in ("mpi", "mpi_new_shapes")]
    if between_ranks := [row for row in on_mpi if MPI_NAME.search(row["beside"])]:
        chart(between_ranks, ROOT / "docs" / "images" / "performance.png")


if __name__ == "__main__":
    main()
