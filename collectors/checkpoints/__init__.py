"""Finding checkpoints and telling whether they are complete."""
