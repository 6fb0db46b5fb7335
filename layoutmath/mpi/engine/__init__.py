"""The engine that runs every collective.

    steps        one rank's part in a collective, as plain data
    exchange     binds users' arrays to steps, and turns any rank's refusal into every rank's error
    trees        an argument's lists and dicts; `plain_values` are the leaves that are no arrays
    arguments    reads the leaves, and the numbers that go with them
    overlaps     outputs that share memory with other arrays
    program      steps as C structs, and the loop that pumps their bytes
    cursors      regions of arrays as streams of bytes; `staging` brings them a device's in chunks
    transport    links to other ranks, and the consistency check that opens each call
    window       the shared memory of a node's ranks
    duplicates   MPI communicators of our own
    waiting      timeouts, and the end of a job

It knows of no collective in particular: those are in `layoutmath.mpi.collectives`.
"""
