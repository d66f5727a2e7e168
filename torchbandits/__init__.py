"""Bandits that choose their own features."""
