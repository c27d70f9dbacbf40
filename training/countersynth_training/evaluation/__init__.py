"""Measure whether counterfactual generators can be trusted, on people they never saw."""
