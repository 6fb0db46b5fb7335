"""Use every part that needs neither MPI nor a framework, with only the required dependencies installed."""

import importlib
import pkgutil

import numpy as np

import layoutmath as lm
from layoutmath import pipeline

LEFT_OUT = "mpi", "interop.torch", "interop.jax", "cli.pictures", "__main__"
LEFT_OUT += "checkpoint.storage.objects", "pipeline.running.torch_links"
for module in pkgutil.walk_packages(lm.__path__, "layoutmath.", onerror=lambda name: None):
    if not module.name.removeprefix("layoutmath.").startswith(LEFT_OUT):
        importlib.import_module(module.name)

mesh, whole = lm.Mesh({"tp": 2}), np.arange(24).reshape(4, 6)
rows, columns = lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))
moved = lm.plan(whole.shape, rows, columns).apply({0: whole[:2], 1: whole[2:]})
assert np.array_equal(moved[1], whole[:, 3:])
assert pipeline.simulate(pipeline.schedule("1f1b", stages=4, micro_batches=8), forward=1, backward=2).end_time == 33
