"""One scan's other contrasts."""
