"""All that is particular to rows with images."""
