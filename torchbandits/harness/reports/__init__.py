"""Tables and figures about finished work: the jobs of a sweep, or the maps ranked on a log."""
