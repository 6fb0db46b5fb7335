"""Where the executor's portions go: into `files`, into `arrays`, or into a `comparison` with what is stored.

`errors` measures how far they are from other tensors. `files` finds their places with `gaps`, sums them up with
`item_checksums`, and keeps a `journal` from which another run can resume.
"""
