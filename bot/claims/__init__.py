"""Claims: people's word that they will use certain GPUs for a time."""
