"""What becomes of a layout under an operation, and what kind of thing a plan is. None of it looks at single ranks.

steps          what a cut does to a length, and whether it is even
scaling        the cuts of two dims as cuts of their product, and back
reshaping      `Layout.reshape` and `Layout.transpose`
digits         how many elements two even layouts have on the same ranks, in closed form
traffic        `Plan.moved` and `Plan.cost`
collectives    `Plan.collective`
equations      reads an einsum equation
operands       an einsum's operands, as C structs
choices        what a choice of layouts for an einsum moves
propagation    `layoutmath.propagate`: the search among those choices
"""
