"""`ingest` and `export`: from users' files to sets, and back."""
