"""One subject's counterfactuals, as planes and whole volumes.

Work happens on *view axes*: the scan's own voxels, reordered to run towards inferior, posterior and left.
So every way of storing a scan gives the same result, and a plane is ready to show as it is.
"""
