"""A bandit to a file, and back."""
