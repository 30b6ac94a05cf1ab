"""What a run's folder says about its student. Nothing here imports torch, so that a report is quick."""
