"""From a row to its tokens and labels."""
