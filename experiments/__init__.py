"""Reproduction grids and benchmarks. They run from a checkout, and are not in the wheel."""
