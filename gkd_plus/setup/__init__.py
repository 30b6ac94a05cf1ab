"""Options, the plan that is made before any weights load, and building the parts of a step from it."""
