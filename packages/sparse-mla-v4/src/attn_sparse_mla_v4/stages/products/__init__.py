"""The FP8 projections, alone and fused with their neighbours."""
