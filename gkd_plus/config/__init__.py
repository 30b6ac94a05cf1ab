"""The options, and the facts of a run that follow from them."""
