"""The standard scorer of each task, as counts that add up over examples."""
