"""Where the executor's portions go: into `files`, into `arrays`, or into a `comparison` with what is stored.

`errors` measures how far they are from other tensors.
"""
