"""The CSV log that `Bandit` writes, and that `read_log` reads with no settings."""
