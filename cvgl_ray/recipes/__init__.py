"""Recipes: a model and a list of stages, as YAML. The files beside this module are the built-in ones."""
