"""What `save` and `load` need inside a running job, beside the engine that all checkpoint calls share.

- `state` takes a trainer's nested state apart into named leaves, and puts what was loaded back into it.
- `stateful` opens torch's modules and optimizers, `shards` finds the layouts that tensors carry, and `per_rank` keeps
  what differs by rank.
- `offers` has the ranks agree on what they hold, and plans a save once. `replicas` checks what it assumes.
- `snapshots` runs a save in the background.
- `requests` is what a load asks for. `sharing` has one replica read each shard, and pass it to the others.
- `teams` share the reading of a tensor whose shards are interleaved in the files.
"""
