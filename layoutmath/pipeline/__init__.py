"""Pipeline schedules: when each stage works and sends. Build, check, simulate, balance and run them.

A model is cut into *pieces*, and each *stage* holds one or more of them, its *chunks*. A schedule gives each stage an
order of *blocks*: the forward or backward pass of one micro-batch through one piece.

    schedule ──┐                ┌─► simulate ─► write_trace
    check ─────┼─► Schedule ────┼─► balance, compare
    read_csv ──┘                └─► run, write_csv

A `Schedule` is always complete and free of deadlock, so nothing after it checks again. Only `run` needs ranks, and
it is handed an MPI communicator or a torch process group.

    schedules, orders   a `Schedule`, and the compiled builders of the named ones
    events              one order for all blocks and transfers, in which none can deadlock
    checker, torch_csv  schedules from elsewhere, and to torch
    costs               users' times and sizes as checked arrays
    simulator, clock    when each block runs and what memory is held, and the compiled loops for that
    trace               a simulation for Perfetto
    balancer, layers    which layers each piece gets; `splitting/` has the search
    running/            a step on real ranks
"""

from layoutmath.pipeline.balancer import Balance, balance, compare
from layoutmath.pipeline.checker import check
from layoutmath.pipeline.layers import Layer
from layoutmath.pipeline.running.runner import run
from layoutmath.pipeline.schedules import Block, Message, Schedule, schedule
from layoutmath.pipeline.simulator import IdleParts, Simulation, simulate
from layoutmath.pipeline.torch_csv import read_csv, write_csv
from layoutmath.pipeline.trace import write_trace

__all__ = [
    "Balance",
    "Block",
    "IdleParts",
    "Layer",
    "Message",
    "Schedule",
    "Simulation",
    "balance",
    "check",
    "compare",
    "read_csv",
    "run",
    "schedule",
    "simulate",
    "write_csv",
    "write_trace",
]
