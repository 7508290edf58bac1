"""Pictures of a run: a snapshot taken on the loop, and drawn in another process."""
