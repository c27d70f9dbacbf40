"""Judge a counterfactual without a window: regions, checks, comparisons, worklists and reports."""
