"""`fp8_linear`, and the two fusions around it: `frontend` and `root_fusion`."""
