"""Inputs to vectors: feature maps, and the bank that evaluates many at once."""
