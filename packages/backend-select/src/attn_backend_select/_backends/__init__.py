"""One adapter for each library. Importing one imports its library."""
