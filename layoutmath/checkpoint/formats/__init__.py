"""One module for each file format. None reads a tensor's data, and any bytes give a result or a `LayoutError`."""
