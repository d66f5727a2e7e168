"""The model of rewards that ranks maps and makes an estimate doubly robust."""
