"""Wavelet denoising of signals, images and volumes."""
