"""The default against its control and simple baselines, on real sets."""
