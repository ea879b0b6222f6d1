"""ZeRO-3's hooks, prefetching and sharded construction."""
