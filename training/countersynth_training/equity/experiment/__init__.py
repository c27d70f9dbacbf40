"""The experiments of Pombo et al. (2023), section 3.2, on a prepared cohort."""
