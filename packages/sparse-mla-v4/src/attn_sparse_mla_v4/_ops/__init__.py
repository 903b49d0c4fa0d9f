"""The stages of the V4 pipeline. A folder holds the ops that share a reference and a kernel source."""
