"""The `gkd-plus` command. The scripts in `recipes/` call the same functions."""
