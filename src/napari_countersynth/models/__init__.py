"""The generators, what they are conditioned on, and the bundles that store them."""
