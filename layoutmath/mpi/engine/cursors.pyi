# Nothing here is visible from Python; see cursors.pxd.
