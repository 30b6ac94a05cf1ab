"""The folder of a run. Nothing here imports torch."""
