"""The rows that the README shows."""

# The work of a race. The README adds the worst ratio of any race of the same function.
SPEED_HEADLINES = [
    "`posterior_mean`, 10⁵, a sigma each",
    "`denoise`, 4096² float32",
    "`gaussian_max`, 10⁹, one core",
    "`simulate_risk` of `james_stein`, 10⁴ × 10³",
    "`sure_threshold`, 10⁸",
]

REAL = "denoising real noise, dB over the input"
SCENES = "denoising 417 scenes, dB over the input"
WHITE = "denoising white noise, dB over scikit-image"
HARD = "Empirical Bayes from n = 1000, on rates, counts, effect sizes, replicates and skewed covariates"


def mean_and_worst(table, data):
    return f"{table}: {data}, mean", f"{table}: {data}, the worst"


# The keys of two figures of quality: a mean, and the worst case that we know.
QUALITY_HEADLINES = {
    "`denoise`, dB gained on 6 real microscope frames": mean_and_worst(REAL, "6 microscope frames"),
    "`denoise`, dB gained on 80 real photographs": mean_and_worst(REAL, "80 photographs"),
    "`denoise`, dB gained on 417 scenes with faint white noise": mean_and_worst(SCENES, "faint white noise"),
    "`denoise`, dB above scikit-image on 8 images with loud noise": mean_and_worst(
        WHITE, "grey: 8 images at 3 noise levels"
    ),
    "`empirical_bayes`, coverage of 95% intervals on its hardest simulated data": (
        f"{HARD}: coverage of 95% intervals, worst kind of data",
        f"{HARD}: coverage of 95% intervals, worst data set",
    ),
    "`empirical_bayes`, share of false signs at `lfsr() < 0.05`, on its hardest prior": (
        "Empirical Bayes: false signs among `lfsr() < 0.05`, pooled: worst prior, n from 10 to 10⁵",
        "Empirical Bayes: false signs among `lfsr() < 0.05`, worst data set with 100 found",
    ),
}
