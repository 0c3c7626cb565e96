"""The rows that the README shows."""

# The work of a race. The README adds the worst ratio of any race of the same function.
SPEED_HEADLINES = [
    "`posterior_mean`, 10⁵, a sigma each",
    "`denoise`, 4096² float32",
    "`gaussian_max`, 10⁹, one core",
    "`simulate_risk` of `james_stein`, 10⁴ × 10³",
    "`sure_threshold`, 10⁸",
]

# The keys of two figures of quality: a mean, and the worst case among the same data.
QUALITY_HEADLINES = {
    "`denoise` on 80 real photographs, gain in dB": (
        "denoising real noise, dB over the input: 80 photographs, mean",
        "denoising real noise, dB over the input: the worst of the 80 photographs",
    ),
}
