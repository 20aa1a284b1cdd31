"""The one training loop, and what it needs of the machine."""
