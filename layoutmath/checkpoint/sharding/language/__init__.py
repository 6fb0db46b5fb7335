"""What rule files are written in.

- `documents` finds a file, those that it extends, and the shipped ones for a model's type. `tables` checks their keys.
- `expressions` works out sizes and conditions from a model's configuration.
- `patterns` match and make tensor names. `moments` reads a name as that of a parameter's optimizer state.
"""
