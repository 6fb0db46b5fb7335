"""What layoutmath raises for a value it cannot use."""


class LayoutError(ValueError):
    """An argument or a file is of the right type but cannot be used. The message says why, and the way out.

    >>> import layoutmath as lm
    >>> try:
    ...     lm.Mesh({"tp": 0})
    ... except lm.LayoutError as error:
    ...     print(error)
    the size of axis 'tp' is 0, but must be at least 1
    """


class LayoutOSError(LayoutError, OSError):
    """Another program took a local output's place during the run. Callers catch it as either kind."""
