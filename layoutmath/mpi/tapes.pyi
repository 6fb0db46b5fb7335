# Nothing here is visible from Python; see tapes.pxd.
