"""What a bandit tells its user: the log, the charts and warnings."""
