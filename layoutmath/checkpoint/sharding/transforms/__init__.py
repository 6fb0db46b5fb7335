"""The transforms of a rule file, which make tensors from others before the rules place them.

- `steps` reads one, and gives its inverse. `operations` has what each kind does.
- `running` finds the tensors of a checkpoint that each step takes, and lets their optimizer state follow.
  `quantised` sees to it that scales do.
- For a live move, `tracing` follows the steps back to a layout for each of the model's own tensors, whose `parts` it
  finds in a rank's arrays.
- `dequantising` is the one transform that has no inverse, and so is an option of `reshard`.
"""
