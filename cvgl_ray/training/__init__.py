"""Losses, batch plans, the optimisation step, the stages and the loop that runs them."""
