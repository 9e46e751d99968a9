"""KV caches and recurrent state, their snapshots, and prefix reuse."""
