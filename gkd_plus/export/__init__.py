"""Writes a student in the format that it is served in, and scores that file."""
