"""Starting a run on many hosts, and keeping it going."""
