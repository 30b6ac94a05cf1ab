"""`gkd-plus generate`: a teacher's answers to a file of prompts."""
