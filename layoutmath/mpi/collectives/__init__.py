"""What each collective does: it checks its arguments, and describes itself as an exchange, which is cached.

    entries        the compiled first lines of the calls: find the exchange in the cache, and run it
    resharding     a plan as an exchange; `prepared` is the result; `pieces` and `tiles` make regions of its transfers
    partial_values the steps of plans that reduce
    whole_models   a model's move
    replicas       `broadcast_copies` and `gather_whole`
    reductions     `all_reduce`, `reduce` and `reduce_scatter`
    movement       `broadcast`, the gathers and `scatter`
    rank_lists     lists with an entry for each rank, and `all_to_all`
    flat           arrays laid end to end, with a share for each rank
    headers        tell a receiver what is coming: the lengths, and the `forms` of arguments
    algorithms     who sends what to whom, as steps that need no MPI to be counted; `rooted` has the gather's tree
    buckets        which arrays travel together, and how one divides among the ranks
    group          an engine as a `distributed.Group`

`layoutmath.mpi.engine` runs the steps.
"""
