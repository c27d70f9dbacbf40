"""Scans: read, write, orient, align and normalise.

*World* is a scan's own RAS+ frame and *template* is ICBM152's, both in millimetres.
"""
