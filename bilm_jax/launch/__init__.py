"""Starting a run on many hosts, keeping it going, and sizing it up beforehand."""
