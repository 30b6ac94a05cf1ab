"""Makes a model smaller in depth and in width, by what matters on the user's data."""
