"""What an open checkpoint is, in every format.

- `metadata`: the table of contents, with a row for each shard.
- `chunks`: the bytes that those rows point into, and `checksums`, which checks them as they are read.
- `dtypes`: the element types of tensors.
- `values`: the entries that are not tensors, such as a step.
"""
