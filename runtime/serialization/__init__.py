"""Values and messages as bytes. Decoding never imports a module or runs code."""
