"""Checks of what a study relies on: score intervals, unfamiliar rows and suggestions."""
