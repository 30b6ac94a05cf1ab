"""Data set formats, loss masks, truncation and batches."""
