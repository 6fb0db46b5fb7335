"""From two layouts to one rank's transfers. Each part builds on those above it.

tiles               a layout covers the tensor with tiles, each of which has one set of replicas
bounding_ranges     bounds on the tiles that a box meets, found without visiting them
sender_selection    which replica sends a piece to which receiver
matching            intersects the tiles of both layouts into strided boxes
"""
