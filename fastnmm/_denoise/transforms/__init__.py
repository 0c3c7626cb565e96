"""The wavelet transforms: their filters, and the plans that the kernels run on."""
