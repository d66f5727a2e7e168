"""Hydra, Lightning and TensorBoard around the library, and its commands."""
