"""How the rows of a micro-batch lie in a model's inputs."""
