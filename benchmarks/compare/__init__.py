"""Shardkeep beside its peers and plain I/O. `scripts/bench --help` says how to run it."""
