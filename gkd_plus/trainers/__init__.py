"""The public trainers, their configs, and the bridge from `Trainer` to a `Step`."""
