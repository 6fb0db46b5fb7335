"""MindSpore's unified folder: whole tensors in safetensors files, an index of them, and a file of everything else."""

import warnings

from layoutmath.checkpoint.contents.metadata import Checkpoint, Contents
from layoutmath.checkpoint.formats import safetensors
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common.weight_files import finish_reading
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.storage.base import Location

INDEX, EXTRAS = "param_name_map.json", "hyper_param.safetensors"


class Unified(Format):
    name = "unified"

    def detect(self, location: Location) -> bool:
        return bool(location.files(INDEX)) if location.is_dir() else location.matches(INDEX)

    def read(self, source: Source) -> Checkpoint:
        index = source.location.files(INDEX)[0] if source.location.is_dir() else source.location
        parts = safetensors.FORMAT.read_indexed(source, index)
        source.origin.stem = ""
        for file in source.origin.files:
            file.checksums = None  # a part inherits that of some file that it was made from
        extras = index.parent / EXTRAS
        if extras.is_file() and all(file.location != extras for file in source.origin.files):
            parts.append(_extras(source, extras, Contents.join(parts)))
        return finish_reading(source, safetensors.FORMAT.name, {0: parts})


def _extras(source: Source, location: Location, merged: Contents) -> Contents:
    """What MindSpore did not merge, it copied from rank 0. That is right for a step counter, but not for a shard."""
    extras = safetensors.FORMAT.read_file(source.open(location))
    whole = {name: merged.specs[spec][1] for name, spec in zip(merged.names, merged.spec_of, strict=True)}
    shapes = {name: extras.specs[spec][1] for name, spec in zip(extras.names, extras.spec_of, strict=True)}
    arrays = [name for name, shape in shapes.items() if shape not in ((), (1,)) and name not in whole]
    # State is named for its parameter, as in `accu_grads.w`.
    shards = [name for name in arrays if whole.get(name.partition(".")[2], shapes[name]) != shapes[name]]
    doubtful = [name for name in arrays if name.partition(".")[2] not in whole]
    way_out = "for the whole tensors, convert the job's rank folders with --from"
    if named := list(filter(source.wanted, shards)):
        warnings.warn(f"{location} has only rank 0's shard of {listing(named)}, left out; {way_out}", stacklevel=2)
    if named := list(filter(source.wanted, doubtful)):
        warnings.warn(f"{location} has {listing(named)} as rank 0 had it, perhaps a shard; {way_out}", stacklevel=2)
    extras.keep([row for row, name in enumerate(extras.names) if name not in shards and name not in whole])
    return extras


FORMAT = Unified()
