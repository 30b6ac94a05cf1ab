"""From encoded rows to each rank's micro-batches."""
