"""Classifiers and embedding models: what their folders say of them, and how they are run on text."""
