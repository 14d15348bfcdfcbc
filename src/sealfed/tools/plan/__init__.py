"""`sealfed plan`: what a run would cost, found without training."""
