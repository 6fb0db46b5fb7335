"""The compiled kernels, a module per concept. Users import their names from `layoutmath`."""
