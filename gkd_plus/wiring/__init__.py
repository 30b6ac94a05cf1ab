"""From options to specs, and from specs to the parts of a step."""
