"""From a file's text to its rows."""
