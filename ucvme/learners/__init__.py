"""Ways to turn labelled and unlabelled examples into a predictor."""
