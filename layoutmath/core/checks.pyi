# Nothing here is visible from Python; see checks.pxd.
