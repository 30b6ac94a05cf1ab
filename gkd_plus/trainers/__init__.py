"""The trainers, their configs and the behaviour they share."""
