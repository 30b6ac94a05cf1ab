"""What a run does around its steps: the guard against a non-finite loss, checkpoints and the export."""
