"""Ready-made feature maps, and the parts that maps are composed of."""
