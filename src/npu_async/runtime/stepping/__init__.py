"""Observes a training step for a plan: what enters the model, what ranks share, what is saved."""
