"""The parts of the engine that evaluate the rules, and that close the runs which have ended."""
