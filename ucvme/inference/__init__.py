"""Saved runs, and predictions from them."""
