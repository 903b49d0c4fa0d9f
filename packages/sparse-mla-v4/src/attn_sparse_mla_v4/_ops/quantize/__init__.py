"""`quantize` and `index_queries`: activations as the operands of FP8 and MXFP4 GEMMs."""
