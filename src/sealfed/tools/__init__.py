"""The commands around a run: plan, sweep, audit and predict."""
