"""Pure torch geometry: sample, flow, differentiate and smooth.

Volumes are (C, X, Y, Z). Points and vectors are (3, ...), with components in X, Y, Z order.
In a grid's *unit frame*, its first and last voxel centres lie at -1 and 1 on each axis.
A matrix named `b_from_a` is a 4×4 affine that takes points in frame `a` to frame `b`.
"""
