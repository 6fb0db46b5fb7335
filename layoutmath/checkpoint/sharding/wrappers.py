"""What trainers and their wrappers add to a parameter's name."""

import re

# These wrap any module, so they may stand anywhere in a name: torch.compile, activation checkpointing and FSDP.
INNER_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# These stand in front: the keys of a saved tree, and DistributedDataParallel. A model's own names may begin with them.
OUTER_WRAPPERS = ("app", "state_dict", "model", "module")

_INNER = re.compile(rf"(?<![^.])(?:{'|'.join(INNER_WRAPPERS)})\.")
_OUTER = re.compile(rf"^(?:(?:{'|'.join(OUTER_WRAPPERS)})\.)+")


def without_inner_wrappers(name: str) -> str:
    """`layers.0._orig_mod.w` becomes `layers.0.w`."""
    return _INNER.sub("", name)


def unwrapped(name: str) -> str:
    """What all the spellings of one parameter's name have in common: `w`, for `app.model._orig_mod.w`."""
    return _OUTER.sub("", without_inner_wrappers(name))
