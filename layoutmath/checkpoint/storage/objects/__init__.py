"""Object stores, through obstore. This is imported only for a URL.

- `requests`: how requests are retried, and what their failures are called.
- `keys`: the objects in a folder, as they are.
- `reading`: listings and ranged reads, with `read_ahead` for the many small ones.
- `buckets` and `hub`: the two stores, for S3, Google Cloud and Azure, and for Hugging Face.
- `claims`: the object by which a run hides what it writes, since a bucket cannot rename.
- `uploads`: an output that appears whole, whose files go up as `streams`.
"""
