"""torch's pipeline schedules, built over stand-in stages so that no process group is needed."""

from types import SimpleNamespace

from torch.distributed.pipelining import schedules


def stand_in_stages(stages, pieces):
    """Rank 0's."""
    sizes = {"group_size": stages, "group_rank": 0, "num_stages": pieces}
    return [SimpleNamespace(**sizes, stage_index=index, submod=None) for index in range(0, pieces, stages)]


def build_order_alone(kind, stages, micro_batches, chunks):
    """A schedule's constructor, without its pass that adds the sends and receives."""
    bare = type(kind, (getattr(schedules, kind),), {"_prepare_schedule_with_comms": lambda *_: None})
    return bare(stand_in_stages(stages, stages * chunks), micro_batches).pipeline_order
