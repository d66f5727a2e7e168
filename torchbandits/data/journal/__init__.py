"""The database behind `Bandit(store=…)`. Only `entries` loads without SQLAlchemy."""
