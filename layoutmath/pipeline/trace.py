"""A simulation in the Trace Event format, which Perfetto and Chrome open."""

import json
import os
from collections.abc import Iterator

from layoutmath.errors import LayoutError
from layoutmath.files import replacing
from layoutmath.pipeline.costs import read_cost
from layoutmath.pipeline.simulator import Simulation


def write_trace(simulation: Simulation, path: str | os.PathLike[str], *, unit: float = 1e-3) -> None:
    """Write each stage's blocks and memory for Perfetto. `unit` is the simulation's unit of time, in seconds.

    >>> import json, pathlib, tempfile
    >>> from layoutmath import pipeline
    >>> result = pipeline.simulate(pipeline.schedule("gpipe", stages=1, micro_batches=1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pipeline.write_trace(result, f"{folder}/trace.json")
    ...     events = json.loads(pathlib.Path(folder, "trace.json").read_text())["traceEvents"]
    >>> [(event["name"], event["ts"], event["dur"]) for event in events if event["ph"] == "X"]
    [('0F0', 0.0, 1000.0), ('0B0', 1000.0, 2000.0)]
    """
    if not isinstance(simulation, Simulation):
        raise TypeError(f"simulation must come from pipeline.simulate, not be {simulation!r:.80}")
    nanoseconds = 1e9 * read_cost(unit, "unit")
    if not nanoseconds or simulation.end_time * nanoseconds >= 2**63:
        raise LayoutError(f"unit is {unit}, but must be above 0 and leave the step shorter than 2**63 nanoseconds")
    with replacing(path, "w", encoding="ascii") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
        for stage in range(simulation.schedule.stages):
            file.write(",\n" if stage else "")
            file.write(",\n".join(map(json.dumps, stage_events(simulation, stage, nanoseconds))))
        file.write("\n]}\n")


def stage_events(simulation: Simulation, stage: int, nanoseconds: float) -> Iterator[dict[str, object]]:
    """Times are microseconds, rounded to the viewers' nanoseconds first so that neighbouring blocks do not overlap."""
    track = {"pid": stage + 1, "tid": stage + 1}  # 0 is the idle process to a viewer
    yield {"ph": "M", "name": "process_name", **track, "args": {"name": f"stage {stage}"}}
    yield {"ph": "M", "name": "process_sort_index", **track, "args": {"sort_index": stage}}
    yield {"ph": "M", "name": "thread_name", **track, "args": {"name": "blocks"}}
    starts, ends = ((times * nanoseconds).round().tolist() for times in simulation.times(stage))
    for block, start, end in zip(simulation.schedule.order(stage), starts, ends, strict=True):
        timing = {"ts": start / 1000, "dur": (end - start) / 1000}
        yield {"ph": "X", "name": str(block), "cat": block.kind, **track, **timing, "args": block._asdict()}
    times, levels = simulation.memory(stage)
    for time, level in zip((times * nanoseconds).round().tolist(), levels.tolist(), strict=True):
        yield {"ph": "C", "name": "memory", **track, "ts": time / 1000, "args": {"held": level}}
