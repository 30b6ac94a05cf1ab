"""Divergences, the single-pass head loss and feature losses. Depends on torch and Triton only."""
