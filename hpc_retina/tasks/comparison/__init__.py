"""`compare`: one table from several results or runs."""
