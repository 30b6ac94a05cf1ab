"""From a recipe and flags to a config, data and a trainer."""
