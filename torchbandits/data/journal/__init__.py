"""The database behind `Bandit(store=…)`. Only `address` and `entries` load without SQLAlchemy."""
