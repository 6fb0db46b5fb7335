"""The rules of a rule file, which say how each tensor is cut and which ranks have it.

- `rule` is one rule, and `expansion` lists those of a file, with each block's where it is used.
- `members` lets a module's bias, adapters and scales follow its weight; `scales` knows a quantised one's blocks.
- `stages` deals out layers and experts.
- `sharding` applies them to names, in both directions, and `review` tells what a checkpoint lacks or leaves unused.
"""
