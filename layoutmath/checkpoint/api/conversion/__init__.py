"""The parts of `reshard`.

- `steps` opens, transforms and plans, as the caller's options say.
- `resuming` tells whether an earlier run had the same to do.
- `counting` is the dry run, and `explaining` says what happens to each pattern of names.
"""
