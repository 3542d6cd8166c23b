"""Conditions, and the one evaluator that turns a model, images and conditions into records."""
