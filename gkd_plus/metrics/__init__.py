"""Scores of a sample's text: the built-in ones and a user's own."""
