"""Clients for models that run on a server."""
