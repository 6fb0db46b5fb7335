"""A job whose last rank fails in the middle of its work: faults.py FAULT WORK [ARGUMENT...]."""

import itertools
import os
import signal
import subprocess
import sys

import numpy as np

import layoutmath as lm
from layoutmath import checkpoint
from layoutmath.mpi import Communicator

fault, work, *arguments = sys.argv[1:]
comm = Communicator(timeout=10 if fault == "unplug" else None)


def fail():
    if comm.rank == comm.size - 1:
        print(f"the last rank meets its fault in {work}", flush=True)
        if fault == "unplug":
            subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
        else:
            os.kill(os.getpid(), signal.SIGKILL)


def collectives():
    gradient = np.ones(1 << 20, np.float32)
    for step in range(6):
        running = comm.all_reduce(gradient, async_op=True)
        if step == 3:
            fail()
        assert (running.wait() == comm.size).all()


def reshard(source, output):
    def progress(done, total):
        if total // 2 < done < total:
            fail()

    checkpoint.reshard(source, output, dst="tp=2", overwrite=True, memory="256K", comm=comm, progress=progress)


def save(output):
    writes = itertools.count()

    def write_and_fail(*arguments, write=os.pwritev):
        written = write(*arguments)
        if next(writes) == 4:
            fail()
        return written

    os.pwritev = write_and_fail
    rows = lm.Layout(lm.Mesh({"dp": comm.size}), ("dp",))
    checkpoint.save(output, {"w": np.ones(1 << 20)}, {"w": rows}, overwrite=True, memory="256K", comm=comm)


globals()[work](*arguments)
print("finished")
