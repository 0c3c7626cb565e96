"""Kernels for wavelet transforms and the denoiser."""
