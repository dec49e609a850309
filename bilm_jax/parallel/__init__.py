"""The mesh, and the softmax table that is sharded over it."""
