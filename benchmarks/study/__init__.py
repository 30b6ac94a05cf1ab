"""The study: which method gives the best student in a given time, on tiny models and generated tasks."""
