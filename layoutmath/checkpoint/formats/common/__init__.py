"""What several formats share.

- `weight_files`: the base of formats whose files are named arrays, one set of files for each rank.
- `folders`: rank folders, and which of several training steps to take.
- `boxed`: tensors that are stored as boxes, without a mesh.
- `torch_files`: the tensors and the names in what `torch.save` wrote.
- `torch_ranks`: puts together such files of several ranks.
- `samples`: a few values of a tensor, while a checkpoint is opened.
- `index`: files that name other files.
- `manifest`: `layoutmath.json`, which records the layouts and checksums of such files that we wrote.
"""
