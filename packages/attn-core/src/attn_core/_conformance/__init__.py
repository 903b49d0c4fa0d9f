"""The cases that every implementation of an op must pass, and how they are judged."""
