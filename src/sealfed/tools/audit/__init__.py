"""`sealfed audit`: what a curious server, and sites that collude with it, could recover.

Attacks get the transcript, the config, the public model and any colluders' secrets. Only
`ground_truth` reads site data, and only `collusion` the other sites' true updates.
"""
