"""VSA inside other libraries' models."""
