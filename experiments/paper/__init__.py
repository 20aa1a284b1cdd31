"""The tables and figures of the paper, from the records."""
