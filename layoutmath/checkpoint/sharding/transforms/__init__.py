"""The transforms of a rule file, which make tensors from others before the rules place them.

- `steps` reads one, and gives its inverse. `operations` has what each kind does.
- `running` finds the tensors of a checkpoint that each step takes, and lets their optimizer state follow.
"""
