"""Evaluation: the loss over a whole data set, and measures of sampled text."""
