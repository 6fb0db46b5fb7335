"""The loops over elements. They know arrays and strided boxes, and nothing of layouts.

boxes     clip, simplify and restride tables of strided boxes
copy      strided boxes of any item size, between arrays of any strides
reduce    element-wise reductions that give the same bits on every CPU
cast      between floating-point types, with the roundings of torch

The C headers hold the loops themselves. `variants.h` compiles them once for each instruction set.
"""
