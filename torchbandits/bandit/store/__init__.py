"""One bandit across processes and crashes: each worker follows a journal in a database."""
