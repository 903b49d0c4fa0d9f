"""Our attention in other libraries' models."""
