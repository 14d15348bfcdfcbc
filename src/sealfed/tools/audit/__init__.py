"""`sealfed audit`: what a curious server could recover from a recorded run.

Attacks get the transcript, the config and the public model. Only `ground_truth` reads site data.
"""
