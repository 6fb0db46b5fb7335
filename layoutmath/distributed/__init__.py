"""What the ranks of a job have in common, whichever library carries their messages. It imports neither MPI nor torch.

group   the ranks that make a call together: one process, an MPI communicator, or a torch process group
"""
