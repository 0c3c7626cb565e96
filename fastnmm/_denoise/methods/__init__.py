"""The methods of denoising, a module each. `method.py` says what one must do."""
