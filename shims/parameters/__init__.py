"""Read and write access to sharded and unsharded parameters."""
