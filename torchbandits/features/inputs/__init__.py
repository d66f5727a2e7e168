"""Contexts as users give them, to the numbers, texts and images that maps read."""
