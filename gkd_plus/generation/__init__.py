"""Whose completions a step uses, and how they are sampled."""
