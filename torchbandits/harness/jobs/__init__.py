"""One job: building it from a config, playing its rounds, and the files in its folder."""
