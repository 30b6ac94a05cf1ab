"""Hands the hooks of `Trainer` to a `Step`. Each class extends the last: the step, rows, evaluation, training."""
