"""One layout model, one planner and one copy kernel. Users import the public names from `layoutmath`.

The public values, which read and check their arguments:

    mesh, cuts, layout, plan, transfers    `Mesh`; `Cut` and `Interleave`; `Layout`; `Plan`; `Transfers`
    values                                 the plain records that those hand out
    notation                               a layout as text, and as a versioned dict
    tensor_maps, opt_shards                MindSpore's notation

What they call:

    indexing/    which indices of a tensor a rank holds
    planner/     from two layouts to one rank's transfers
    algebra/     transpose, reshape, propagate; what a plan is, and what it costs
    kernels/     the loops over elements
    libraries/   the arrays of torch, JAX, CuPy and others
    in_memory    runs a plan on arrays in one process; `scatter` sums partial values whose number varies
    checks       users' integers as C values, and the limits
    arrays       users' arrays and dtypes; `overlaps` finds those that share memory
"""
