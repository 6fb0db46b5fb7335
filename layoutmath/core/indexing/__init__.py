"""Which indices of a tensor a rank holds. Each part builds on those above it.

vectors      growable C arrays, with one size limit
division     how one cut divides a length among its pieces
box_index    a table of explicit boxes, as a k-d tree
geometry     a layout, compiled to C structs
runs         strided pairings of two index spaces; one operation composes and intersects them
halos        the pieces of a dim that has ghost cells
segments     one dim's cuts, followed to a rank's indices or inverted to the ranks that hold some
flat_windows the pieces of a flat cut, as strided boxes of the block
rank_sets    regular sets of mesh positions, searched and intersected by arithmetic
shapes       which shapes a layout takes, and the shapes of its shards
extents      where in the tensor a shard lies
replicas     the ranks that hold the same shard
"""
