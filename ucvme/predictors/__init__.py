"""Trained things: inputs in, a mean and its variances out."""
