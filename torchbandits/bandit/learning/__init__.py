"""The policy in service, with its features and the history that they are fitted to."""
