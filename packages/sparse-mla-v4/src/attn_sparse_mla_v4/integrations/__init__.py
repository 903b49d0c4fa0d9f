"""Our layer inside other libraries' models."""
