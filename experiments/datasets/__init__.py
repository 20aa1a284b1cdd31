"""The data sets of the paper, each as a table."""
