"""The sources of models. `registry.py` lists them."""
