"""Tables, figures and the run report."""
