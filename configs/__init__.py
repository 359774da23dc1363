"""Recipes, one folder a stage. Installed as `beit_adapt.recipes`."""
