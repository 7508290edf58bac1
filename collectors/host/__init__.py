"""The machine itself: its processes, its users' files, and their secrets."""
