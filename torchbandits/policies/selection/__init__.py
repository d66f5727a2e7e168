"""Policies that weigh many agents, one for each feature map."""
