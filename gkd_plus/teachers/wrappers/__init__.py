"""Teachers that are made of other teachers."""
