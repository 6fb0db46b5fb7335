"""The file types that several checkpoint formats are made of. Nothing here touches a file system or reads a tensor.

unpickler       runs a pickle's opcodes, with every class as inert data
pickles         pickles as the formats use them: loading, and the plain values inside
zips            the members of an uncompressed zip
torch_archive   what `torch.save` writes: a pickled tree, and where the bytes of its tensors are
torch_tensors   the calls by which such a pickle rebuilds tensors, as records
    torch_skeleton  lays out such an archive, with gaps for the tensors
"""
