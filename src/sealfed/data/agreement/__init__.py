"""How the sites agree on their columns, labels and scaling by secure aggregation alone."""
