"""From two layouts to one rank's transfers. Each part builds on those above it.

partial_values      what becomes of each axis that holds partial values
tiles               a layout covers the tensor with tiles: elements that the same ranks store
bounding_ranges     bounds on the tiles that a box meets, found without visiting them
sender_selection    which replica sends a piece to which receiver
matching            intersects the tiles of both layouts into strided boxes

An example, by hand. A vector of 12 lies in blocks on 3 ranks, and is wanted cyclically on 2. What does rank 1 receive?

    index    0  1  2  3  4  5  6  7  8  9 10 11
    src      0  0  0  0  1  1  1  1  2  2  2  2
    dst      0  1  0  1  0  1  0  1  0  1  0  1

1. Its own tile in dst is one strided run: places 0, 1, ..., 5 of its shard hold the indices 1, 3, ..., 11.
2. The cut of src is inverted for those indices. Index 1 is in piece 0, which ends at 4. The next wanted index is 5, in
   piece 1, and the next after that piece is 9, in piece 2. So three tiles are touched, and no other is looked at.
3. Each is matched with the own tile. Piece 1 has the indices 4 to 7 at its places 0 to 3, so the two share 5 and 7:
   places 1 and 3 of the sender, and places 2 and 3 of the receiver. With more dims, a box is a product of such runs.
4. Piece 1 has one replica, rank 1, so that is the sender.

Rank 1 as a sender starts from its tile in src and inverts the cut of dst. It meets the same pair, and so the same box.

>>> import layoutmath as lm
>>> blocks, cyclic = lm.Layout(lm.Mesh({"p": 3}), ("p",)), lm.Layout(lm.Mesh({"p": 2}), (lm.Cut("p", cyclic=1),))
>>> lm.plan((12,), blocks, cyclic).receives(1)[1].boxes
(Box(shape=(2, 1), src_offset=1, src_strides=(2, 0), dst_offset=2, dst_strides=(1, 0)),)
"""
