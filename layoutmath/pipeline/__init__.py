"""Pipeline schedules: when each stage works and sends. Build, check, simulate, balance and run them.

A model is cut into *pieces*, and each *stage* holds one or more of them, its *chunks*. A schedule gives each stage an
order of *blocks*: the forward or backward pass of one micro-batch through one piece.

    schedule ──┐                ┌─► simulate ─► write_trace
    check ─────┼─► Schedule ────┼─► balance, compare
    read_csv ──┘                └─► run, write_csv

A `Schedule` is always complete and free of deadlock, so nothing after it checks again. Only `run` needs MPI, and it is
handed its communicator.
"""

from layoutmath.pipeline.balancer import Balance, balance, compare
from layoutmath.pipeline.checker import check
from layoutmath.pipeline.layers import Layer
from layoutmath.pipeline.runner import run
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
