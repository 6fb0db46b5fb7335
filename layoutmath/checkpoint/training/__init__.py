"""One model of training state, which every format is read into and written from. N formats need no N² converters.

- `state` is the model: weights, ties, the optimizer's states and groups, and the rest.
- `spellings` finds it among the names that a trainer saved.
- `trees` nests a saved state again.
- `checkpoints` goes from a checkpoint to its state, and back.
"""
