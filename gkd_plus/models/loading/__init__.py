"""What a model's folder says, and how its weights are loaded."""
