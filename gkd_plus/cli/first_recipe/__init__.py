"""What `gkd-plus init` finds out about a file and a teacher before it writes a recipe."""
