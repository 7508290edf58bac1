"""The HTTP interface, and the client that the command line uses."""
