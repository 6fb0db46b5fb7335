"""What the ranks of a job have in common, whichever library carries their messages. It imports neither MPI nor torch.

    calls           what ranks must agree on in a call, and the one error that all raise when they do not
    group           the ranks that make a call together, and the consistency check that opens each call
    background      calls that were started with `async_op=True`
    private         a second group of the same ranks, for a thread of its own
    waves           the order in which messages are opened under a cap on staging memory
    gaps            what no transfer fills in a new shard, and what need not move in a halo exchange
    partial_values  `reduce=` and `over=`, as a layout with partial values
    dtensors        a DTensor's placements as a layout, and its local tensor as a shard
    model_moves     the arguments and the results of a whole model's move

`layoutmath.mpi` and `layoutmath.interop.torch` move the bytes.
"""
