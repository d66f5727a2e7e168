"""Which jobs a sweep runs, and what their folders are called."""
