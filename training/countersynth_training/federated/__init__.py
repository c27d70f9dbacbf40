"""Training across hospitals: sites, their privacy, and the averaging of their generators."""
