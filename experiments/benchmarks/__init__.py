"""Timings. Run them on an idle machine."""
