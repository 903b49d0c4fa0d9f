"""The stages of the V4 pipeline. Each is an op, with its public function, reference, kernels and conformance cases."""
