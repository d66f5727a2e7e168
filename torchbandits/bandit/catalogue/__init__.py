"""Items that are known by their features: any number of them, of which a few are scored."""
