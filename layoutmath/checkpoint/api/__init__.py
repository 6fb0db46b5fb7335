"""The public calls, one to a module. Each is the same four steps: open, transform, plan, execute."""
