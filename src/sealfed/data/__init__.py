"""From files, or from Python objects, to each site's training and test examples."""
