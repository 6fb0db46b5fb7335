"""Every figure is a ratio to a peer, or to a limit, that was measured in the same run.

The figures are printed after the run and appended to ``build/bench.jsonl``, from which ``bench/page.py`` makes the
tables of the performance page. A missed target is shown as missed; it does not fail the run.
"""

import json
import statistics
import time
from pathlib import Path

import pytest

RESULTS = Path(__file__).parent.parent / "build" / "bench.jsonl"
rows = []


@pytest.fixture
def report(request):
    """Record one figure that was measured elsewhere, such as in a subprocess or on MPI ranks.

    `ours` and `peer` are in `unit` ("s" or "bytes"), and less is better. The target, if any, is either `faster` (peer
    over ours is at least this) or `at_most` (ours over peer is at most this). If both are a `ranks.Median`, the ratio
    is the median of their runs' ratios, and the row has the least and the greatest as its `spread`.
    """

    def record(work, ours, peer, *, beside, faster=None, at_most=None, unit="s"):
        has_runs = hasattr(ours, "runs") and hasattr(peer, "runs")
        runs = zip(ours.runs, peer.runs, strict=True) if has_runs else [(ours, peer)]
        ratios = [theirs / own if at_most is None else own / theirs for own, theirs in runs]
        ratio = statistics.median(ratios)
        row = {
            "topic": request.module.__name__.rpartition("test_")[2],
            "work": work,
            "beside": beside,
            "ours": ours,
            "peer": peer,
            "unit": unit,
            "ratio": ratio,
            "spread": [min(ratios), max(ratios)] if has_runs else None,
            "faster": faster,
            "at_most": at_most,
            "met": ratio >= (faster or 0) if at_most is None else ratio <= at_most,
        }
        rows.append(row)
        RESULTS.parent.mkdir(exist_ok=True)
        with RESULTS.open("a") as results:
            results.write(json.dumps(row) + "\n")

    return record


@pytest.fixture
def versus(benchmark, report):
    """Time `ours()` and `peer()` in turns, once per test, and report the best round of each.

    For short work, let each function loop over many fresh inputs, and give the two counts as `calls`.
    """

    def compare(work, ours, peer, *, calls=(1, 1), rounds=15, **target):
        peer_times = []

        def run_peer():
            start = time.perf_counter()
            peer()
            peer_times.append(time.perf_counter() - start)

        benchmark.pedantic(ours, setup=run_peer, rounds=rounds)
        report(work, benchmark.stats.stats.min / calls[0], min(peer_times) / calls[1], **target)

    return compare


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("ratios")
    for row in rows:
        if row["at_most"] is not None:
            verdict = f"{row['ratio']:.2f} of it, target at most {row['at_most']:g}"
        else:
            verdict = f"{row['ratio']:.2f}x better" + (f", target {row['faster']:g}x" if row["faster"] else "")
        if row["spread"]:
            verdict += " (runs: {:.2f} to {:.2f})".format(*row["spread"])
        terminalreporter.line(
            f"{'met   ' if row['met'] else 'MISSED'} {row['work']}: {row['ours']:.3g} {row['unit']}"
            f" beside {row['beside']} {row['peer']:.3g} {row['unit']}: {verdict}"
        )
