"""ms-swift's recipes."""
