"""`attn tune`, and the file in which it stores its measurements."""
