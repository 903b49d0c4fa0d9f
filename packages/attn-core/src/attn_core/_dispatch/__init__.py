"""From declarations to the backend that serves a call. Nothing here imports an op's body or a kernel."""
