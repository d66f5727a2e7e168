# The default maps for the kind of data. Simulated environments bring their own.
auto: auto
