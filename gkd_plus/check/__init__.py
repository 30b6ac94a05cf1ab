"""`gkd-plus check`: each fast path against a plain reference, on this machine's device, with small random models."""
