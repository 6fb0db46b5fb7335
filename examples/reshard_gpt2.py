"""Move a GPT-2 between three parallel layouts on four MPI ranks, and check every bit.

    mpiexec -n 4 python examples/reshard_gpt2.py [MODEL]

MODEL is a name on the Hugging Face hub or a folder. Without it, the weights are made up, in GPT-2's shapes.
"""

import argparse
import json
import math
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import layoutmath as lm
from layoutmath.mpi import Communicator

Array = NDArray[Any]

# The dim that tensor parallelism cuts, by the end of a name. GPT-2 stores its matrices as (in, out).
CUT_DIM = {
    "wte.weight": 0,
    "c_attn.weight": 1,
    "c_attn.bias": 0,
    "c_fc.weight": 1,
    "c_fc.bias": 0,
    "c_proj.weight": 0,
}


def cut_dim(name: str) -> int | None:
    return next((dim for ending, dim in CUT_DIM.items() if name.endswith(ending)), None)


def training_layout(name: str) -> lm.Layout:
    """dp=2 x tp=2, with the rows of every block cut once more into optimizer shards."""
    dims = {None: ("dp",), 0: (("tp", "dp"),), 1: ("dp", "tp")}[cut_dim(name)]
    return lm.Layout(lm.Mesh({"dp": 2, "tp": 2}), dims, uneven="ceil")


def serving_layout(name: str, tp: int, width: int, head: int) -> lm.Layout:
    """Tensor-parallel. A rank gets whole heads, with their rows of each of Q, K and V."""
    mesh, dim = lm.Mesh({"tp": tp}), cut_dim(name)
    if dim is None:
        return lm.Layout(mesh)
    cut = lm.Cut("tp", parts=(width,) * 3 if "c_attn" in name else None, unit=head if "attn" in name else None)
    return lm.Layout(mesh, (None,) * dim + (cut,), uneven="balanced")


def expected_shard(name: str, whole: Array, tp: int, rank: int, head: int) -> Array:
    """What `serving_layout` should give a rank, said again in plain NumPy."""
    dim = cut_dim(name)
    if dim is None:
        return whole
    units = np.arange(whole.shape[dim]).reshape(3 if "c_attn" in name else 1, -1, head if "attn" in name else 1)
    return whole.take(np.array_split(units, tp, axis=1)[rank].ravel(), axis=dim)


class MadeUpWeights:
    """GPT-2's shapes. An element's bits come from its place, so any slice can be made without the rest."""

    width, head = 768, 64

    def __init__(self) -> None:
        w = self.width
        self.shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, w), "wpe.weight": (1024, w)}
        block = {"ln_1": (w,), "attn.c_attn": (w, 3 * w), "attn.c_proj": (w, w)}
        block |= {"ln_2": (w,), "mlp.c_fc": (w, 4 * w), "mlp.c_proj": (4 * w, w)}
        modules = {f"h.{layer}.{name}": shape for layer in range(12) for name, shape in block.items()} | {"ln_f": (w,)}
        for name, shape in modules.items():
            self.shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}

    def read(self, name: str, slices: tuple[slice, ...]) -> Array:
        bits = np.array(zlib.crc32(name.encode()), np.uint32)
        for part, n in zip(slices, self.shapes[name], strict=True):
            bits = bits[..., None] * np.uint32(n) + np.arange(n, dtype=np.uint32)[part]
        return bits.view(np.float32)


class SavedWeights:
    """A real model's `model.safetensors`, read slice by slice."""

    def __init__(self, model: str) -> None:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open

        def fetch(name: str) -> Path:
            return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

        config = json.loads(fetch("config.json").read_text(encoding="utf-8-sig"))
        if config.get("model_type") != "gpt2":
            raise ValueError(f"its model_type is {config.get('model_type')!r}; try openai-community/gpt2")
        self.width, self.head = config["n_embd"], config["n_embd"] // config["n_head"]
        self.file = safe_open(fetch("model.safetensors"), "numpy")
        self.shapes = {name: tuple(self.file.get_slice(name).get_shape()) for name in sorted(self.file.keys())}

    def read(self, name: str, slices: tuple[slice, ...]) -> Array:
        saved = self.file.get_slice(name)
        if any(part.start == part.stop for part in slices):  # safetensors refuses an empty slice at a dim's end
            return np.empty([part.stop - part.start for part in slices], saved[:1].dtype)
        return saved[slices]


def open_weights(comm: Communicator, model: str | None) -> MadeUpWeights | SavedWeights:
    if model is None:
        return MadeUpWeights()
    weights = None
    if comm.rank == 0:  # alone first, so that a download happens once and a failure is reported once
        try:
            weights = SavedWeights(model)
        except (OSError, ValueError) as error:
            print(f"cannot read the model {model!r}: {error}", file=sys.stderr)
    if not comm.broadcast(np.array(weights is not None), root=0):
        sys.exit(1)
    return weights or SavedWeights(model)


def gathered(shape: tuple[int, ...], src: lm.Layout, dst: lm.Layout) -> int:
    """The elements that would move if every target rank first gathered the whole tensor."""
    return lm.plan(shape, src, lm.Layout(dst.mesh)).moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    model = parser.parse_args().model
    comm = Communicator()
    if comm.size != 4:
        sys.exit(f"this demo needs 4 ranks, not {comm.size}; start it with mpiexec -n 4")

    def say(line: str) -> None:
        if comm.rank == 0:
            print(line, flush=True)

    weights = open_weights(comm, model)
    shapes = weights.shapes
    layouts = {name: training_layout(name) for name in shapes}
    shards = {name: weights.read(name, layouts[name].slices(shape, comm.rank)) for name, shape in shapes.items()}
    dtypes = {name: shard.dtype for name, shard in shards.items()}

    def megabytes(elements: dict[str, int]) -> str:
        return f"{sum(count * dtypes[name].itemsize for name, count in elements.items()) / 1e6:,.0f} MB"

    total = megabytes({name: math.prod(shape) for name, shape in shapes.items()})
    say(f"{model or 'GPT-2 shapes, made-up values'}: {len(shapes)} tensors, {total}")
    say(f"loaded as dp=2 x tp=2 with optimizer shards: {megabytes({n: s.size for n, s in shards.items()})} on rank 0")

    for tp in (4, 3):
        targets = {name: serving_layout(name, tp, weights.width, weights.head) for name in shapes}
        comm.barrier()
        start = time.perf_counter()
        for name, shape in shapes.items():
            shards[name] = comm.reshard(shards[name], shape, layouts[name], targets[name])
        comm.barrier()
        seconds = time.perf_counter() - start

        checked = 0
        for name, shape in shapes.items() if comm.rank < tp else ():
            whole = weights.read(name, tuple(slice(0, n) for n in shape))
            want = expected_shard(name, whole, tp, comm.rank, weights.head)
            if shards[name].shape != want.shape or shards[name].tobytes() != want.tobytes():
                raise AssertionError(f"rank {comm.rank} has the wrong bits in {name}")
            checked += want.size
        checked = int(comm.all_reduce(np.array(checked)))
        moved = {name: lm.plan(shape, layouts[name], targets[name]).moved for name, shape in shapes.items()}
        naive = {name: gathered(shape, layouts[name], targets[name]) for name, shape in shapes.items()}
        say(f"to tp={tp}: moved {megabytes(moved)} in {seconds:.2f} s; gathering would move {megabytes(naive)}")
        say(f"  all {checked:,} elements on {tp} ranks are right, bit for bit")
        layouts = targets


if __name__ == "__main__":
    main()
