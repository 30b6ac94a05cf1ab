"""Whose completions a step trains on."""
