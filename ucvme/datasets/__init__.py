"""From a user's table and files to batches. Public data sets are adapters to that one table."""
