"""Sets, shards and runs on disk."""
