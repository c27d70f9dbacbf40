"""Train a counterfactual generator on a prepared cohort."""
