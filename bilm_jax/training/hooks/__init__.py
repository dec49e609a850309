"""Everything that reports on a run. Each is a hook, called with what a user's hook gets."""
