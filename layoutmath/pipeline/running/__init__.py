"""One step of a schedule on real ranks.

runner        `run`: its arguments, and the links that they call for
stage         one rank's blocks, and when it sends and receives
links         what a link is; resharding on the way; messages over MPI
torch_links   the same over a torch process group, which alone imports torch
"""
