"""Hydra, Lightning and TensorBoard around the library.

`cli`, `report` and `rank` are the three commands. The modules beside them are what the commands
share, and `jobs`, `sweeps`, `boards` and `reports` do the work.
"""
