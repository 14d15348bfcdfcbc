"""`sealfed audit`: what a curious server could recover from a recorded run.

The attacks get the transcript, the config and the public model. Only `truth` opens a site's data.
"""
