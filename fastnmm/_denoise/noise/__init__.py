"""The models of noise, a module each. `model.py` says what one must do."""
