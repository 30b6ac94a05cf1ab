"""Quicker ways to run a model's layers, which compute the same."""
