"""From any table of decisions to the checked parts of a `Log`."""
