"""One command that checks and measures dscompat on this machine's GPUs. It needs no network."""
