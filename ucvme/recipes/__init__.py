"""Presets, and the one function that resolves settings."""
