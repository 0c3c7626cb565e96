"""Each score's weights, for signals of one, two and three axes. `scripts/fit_noise_scores.py` writes this file."""

WEIGHTS = {
    "floor": {
        "low": (-5.45, -1.36, 5.7),
        "low, if near": (-25.68, -26.97, -38.39),
        "middle": (-2.97, 3.97, -1.67),
        "middle, if near": (-8.65, -15.15, -13.71),
        "last step": (-2.86, -11.46, -4.49),
        "error": (0.53, -9.33, 26.4),
        "error × low": (-6.32, -27.87, -11.56),
        "spread": (7.06, 3.65, 1.62),
        "shading": (-3.88, 0.3, 2.61),
        "neighbours": (-0.55, -13.92, -6.83),
        "other views": (-1.72, -2.35, -0.82),
        "constant": (41.48, 34.58, 20.27),
    },
    "spectrum": {
        "slopes": (-2.38, -1.99, 1.16),
        "first rise": (-5.83, -4.98, -1.35),
        "second rise": (-2.64, -6.27, -9.94),
        "fall": (3.3, 3.75, 4.54),
        "skewness": (-26.29, -16.85, -18.18),
        "direction": (0.0, -6.26, -2.63),
        "spread": (-3.34, -0.91, 1.76),
        "shading": (1.41, 0.13, 2.36),
        "shading, if near": (2.44, 4.55, 1.48),
        "edges": (5.81, 1.1, 3.36),
        "colour": (0.0, 4.94, 0.0),
        "error": (-40.6, -23.44, -9.51),
        "constant": (-6.38, -16.97, -19.6),
    },
}
