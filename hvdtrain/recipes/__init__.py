"""The built-in recipes, and the way to find a user's own. Importing a recipe does not load TensorFlow."""

from hvdtrain.recipes.loading import RECIPES, load_recipe

__all__ = ["RECIPES", "load_recipe"]
