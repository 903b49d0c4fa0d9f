"""Times implementations against their peers, and reports the result."""
