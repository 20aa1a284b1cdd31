"""Encoders, and the networks built on them."""
