"""The grids that a student is exported on, and training through them."""
