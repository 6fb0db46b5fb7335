"""Data-parallel training.

    parameters   the public calls
    model        what each of the collectives among them does
    registry     the arrays that they work on, and the exchanges that have been prepared for those
    modules      a `torch.nn.Module`, whose gradients travel while backward runs
    norms        whether gradients are finite, and their norms

All of it is built on a `Communicator`.
"""
