"""The public calls, one to a module. Each is the same four steps: open, transform, plan, execute.

`resharding`, `loading`, `saving`, `inspecting`, `verifying` and `diffing` have the calls of those names. `sources`
tells which ranks' files are needed, and `rule_layouts` makes a rule file one side of a move in memory.
`conversion` has the parts of `reshard`.
"""
