"""The balancer's search for the best split of a model's layers.

problem   a model and a schedule as arrays, and a first split by dynamic programming
search    annealing, then branch and bound, with the simulator as the judge
"""
