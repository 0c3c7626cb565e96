import pickle
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastnmm as nm
from tests.conftest import sparse

MU = np.array([0, 0, 0.3, -0.5, 1, 1, 2.5, -4]) / 2


@pytest.mark.parametrize("sigma", [1.5, np.linspace(1, 2, 300)])
def test_replicates_are_the_stream_and_estimators_share_them(rng, sigma):
    mu, seen = sparse(rng, 300), []

    def vandal(z, sigma):
        seen.append((z.copy(), threading.get_ident()))
        z *= 0
        sigma *= 0
        return z

    result = nm.simulate_risk(
        {"vandal": vandal, 2: nm.sure_shrink, "ufunc": np.positive}, mu, sigma, replicates=1001, rng=3
    )
    z = mu + sigma * nm.normal((1001, 300), rng=3)
    assert_array_equal([row for row, _ in seen], z)
    assert {thread for _, thread in seen} == {threading.get_ident()}
    assert_allclose(result.losses[2], [np.sum((nm.sure_shrink(row, sigma) - mu) ** 2) for row in z], rtol=1e-12)
    assert_allclose(result.stderr["ufunc"], stats.sem(np.sum((z - mu) ** 2, axis=1)))
    for workers in None, 1, 2, 3, 7:
        assert_array_equal(
            nm.simulate_risk(nm.sure_shrink, mu, sigma, replicates=1001, rng=3, workers=workers).losses,
            result.losses[2],
        )


def test_a_users_estimator_runs_on_threads_when_asked_and_may_call_us():
    both = threading.Barrier(2, timeout=60)

    def nested(z, sigma, axis):
        both.wait()
        return nm.sure_shrink(z, sigma, axis=axis, workers=4)

    options = {"mu": np.zeros(300_000), "sigma": 1, "replicates": 4, "rng": 0}
    assert nm.simulate_risk(nested, workers=2, **options).risk == nm.simulate_risk(nm.sure_shrink, **options).risk


@pytest.mark.parametrize("workers", [None, 2])
def test_a_faulty_estimator_is_named(workers):
    mine = KeyError("mine")

    def raises(z):
        raise mine

    with pytest.raises(KeyError) as caught:
        nm.simulate_risk(raises, MU, 1, workers=workers)
    assert caught.value is mine
    with pytest.raises(ValueError, match=r"'short' returned shape \(7,\)"):
        nm.simulate_risk({"fine": nm.james_stein, "short": lambda z: z[1:]}, MU, 1, workers=workers)
    for holes in lambda z: np.where(z > 4, np.nan, z), lambda z, axis: np.where(z > 4, np.nan, z):
        replicate, index = np.argwhere(MU + nm.normal((5000, 8), rng=0) > 4)[0]
        with pytest.raises(ValueError, match=f"<lambda>.* NaN .* index {index} of replicate {replicate}$"):
            nm.simulate_risk(holes, MU, 1, replicates=5000, rng=0, workers=workers)


def squared(estimate, mu):
    return np.sum((estimate - mu) ** 2)


def worst(estimate, mu):
    return np.abs(estimate - mu).max()


FUSED = {
    "james_stein": nm.james_stein,
    "toward 2": partial(nm.james_stein, target=2, positive=False),
    "toward the mean": partial(nm.james_stein, target="mean"),
    "soft": partial(nm.soft_threshold, threshold=1.2),
    "hard": partial(nm.hard_threshold, threshold=2),
    "sure_shrink": nm.sure_shrink,
}


@pytest.mark.parametrize(("n", "replicates"), [(1, 9), (3, 50), (13, 25_000), (1001, 300), (20_003, 15)])
def test_compiled_simulations_have_the_bits_of_the_public_functions(rng, n, replicates):
    mu = sparse(rng, n)
    options = {"mu": mu, "sigma": 0.7, "replicates": replicates, "rng": 1}

    def wrapped(name):
        if name in ("soft", "hard"):
            return lambda z, axis: FUSED[name](z)
        return lambda z, sigma, axis: FUSED[name](z, sigma, axis=axis)

    expected = nm.simulate_risk({name: wrapped(name) for name in FUSED}, **options).losses
    for workers in 1, 3:
        np.testing.assert_equal(nm.simulate_risk(FUSED, workers=workers, **options).losses, expected)


def test_our_estimators_are_compiled_whole_and_split_into_tasks_anywhere(monkeypatch):
    expected = nm.simulate_risk(FUSED, MU, 1, rng=0).losses
    monkeypatch.setattr("fastnmm._kernels.cpu.losses.TASK", 100)
    monkeypatch.delattr("fastnmm._random.scorers.Scorer.score")
    np.testing.assert_equal(nm.simulate_risk(FUSED, MU, 1, rng=0).losses, expected)


@pytest.mark.parametrize(
    "estimator",
    [
        partial(nm.james_stein, sigma=1, target=np.linspace(0, 1, 8)),
        partial(nm.james_stein, sigma=1, target=[1] * 8),
        partial(nm.james_stein, sigma=1, out=np.empty(8)),
        partial(nm.sure_shrink, sigma=np.linspace(1, 2, 8)),
        partial(nm.sure_shrink, sigma=1, hybrid=True),
        partial(nm.soft_threshold, threshold=np.linspace(1, 2, 8)),
    ],
)
def test_what_partial_has_bound_is_for_one_replicate(estimator):
    expected = [squared(estimator(z), MU) for z in MU + nm.normal((64, 8), rng=0)]
    for loss in None, squared:
        assert_allclose(nm.simulate_risk(estimator, MU, 1, loss=loss, replicates=64, rng=0).losses, expected)


def test_correlated_noise():
    sigma, seen = np.linspace(1, 3, 8), []
    cov = np.outer(sigma, sigma) * 0.6 ** np.abs(np.subtract.outer(range(8), range(8)))

    def spy(z, sigma, axis):
        seen.append((z.copy(), sigma))
        return z

    nm.simulate_risk(spy, MU, cov=cov, replicates=200_000, rng=0)
    z = np.concatenate([batch for batch, _ in seen])
    assert_allclose(z.mean(axis=0), MU, atol=0.03)
    assert_allclose(np.cov(z.T), cov, atol=0.1)
    assert_allclose(seen[0][1], [sigma])
    independent = nm.simulate_risk(nm.james_stein, MU, 2, rng=0)
    assert_allclose(nm.simulate_risk(nm.james_stein, MU, cov=4 * np.eye(8), rng=0).losses, independent.losses)


def test_a_computed_correlation_matrix_has_one_sigma():
    cov = np.diag(1 + 2.0**-51 * np.arange(8))
    assert_allclose(*(nm.simulate_risk(nm.james_stein, MU, rng=0, **k).risk for k in ({"cov": cov}, {"sigma": 1})))


def heavy_tails(rng, shape):
    return rng.standard_t(6, shape)


def test_a_users_noise_is_scaled_like_normals():
    for options in {"sigma": 2}, {"sigma": np.full(8, 2)}, {"cov": 1 + 3 * np.eye(8)}:
        risk, stderr, _ = nm.simulate_risk(np.positive, MU, noise=heavy_tails, replicates=3000, rng=0, **options)
        assert abs(risk - 8 * 4 * 1.5) < 4 * stderr < 4


def test_random_means_give_the_bayes_risk():
    options = {"mu": lambda rng: rng.normal(0, 2, 10), "sigma": 1, "replicates": 3000, "rng": 0}
    risk, stderr, losses = nm.simulate_risk(lambda z: 0.8 * z, **options)
    assert abs(risk - 8) < 4 * stderr < 0.3
    assert_allclose(nm.simulate_risk(lambda z: 0.8 * z, loss=squared, **options).losses, losses)


def test_a_replicate_depends_on_its_number_alone():
    run = partial(nm.simulate_risk, nm.sure_shrink, lambda rng: rng.laplace(size=5), 1, noise=heavy_tails)
    losses = run(replicates=100, rng=0).losses
    assert len(set(losses)) == 100
    assert_array_equal(run(replicates=37, rng=0, workers=3).losses, losses[:37])
    assert not np.isin(run(replicates=100, rng=1).losses, losses).any()


@pytest.mark.parametrize("argument", ["mu", "sigma", "noise", "loss"])
def test_every_function_of_a_users_stays_on_the_calling_thread(argument):
    threads = set()

    def spy(*_):
        threads.add(threading.get_ident())
        return 0 if argument == "loss" else np.zeros(20_000)

    nm.simulate_risk(nm.james_stein, **{"mu": np.zeros(20_000), "sigma": 1, argument: spy}, replicates=200)
    assert threads == {threading.get_ident()}


def test_a_loss_gets_whatever_the_estimator_returned():
    def interval(z, sigma, axis):
        return z - 2 * sigma, z + 2 * sigma

    covered = nm.simulate_risk(interval, MU, 3, loss=lambda ends, mu: ends[0][0] < mu[0] < ends[1][0], rng=0)
    assert_array_equal(covered.losses, np.abs(nm.normal((1000, 8), rng=0)[:, 0]) < 2)


def test_a_loss_may_overwrite_its_arguments():
    def vandal(estimate, mu):
        estimate += 1
        mu -= 1
        return 0

    result = nm.simulate_risk(nm.james_stein, MU, 1, loss={"vandal": vandal, "next": squared}, rng=0)
    assert_allclose(result.losses["next"], nm.simulate_risk(nm.james_stein, MU, 1, rng=0).losses)


def test_the_keys_of_the_result_and_its_table():
    estimators, losses = {("soft", 1): FUSED["soft"], "raw": np.positive}, {"squared": squared, "worst": worst}
    run = partial(nm.simulate_risk, mu=MU, sigma=1, replicates=20, rng=0)
    both = pickle.loads(pickle.dumps(run(estimators, loss=losses)))
    assert list(both.risk) == [(estimator, loss) for estimator in estimators for loss in losses]
    assert run(np.positive, loss=losses).stderr == {loss: both.stderr["raw", loss] for loss in losses}
    assert run(estimators, loss=worst).risk == {name: both.risk[name, "worst"] for name in estimators}

    table = both.to_frame()
    assert list(table) == ["estimator", "loss", "risk", "stderr"]
    assert table.to_numpy().tolist() == [[*key, both.risk[key], both.stderr[key]] for key in both.risk]
    assert run(estimators).to_frame().iloc[0, :2].tolist() == [("soft", 1), "squared_error"]
    assert run(FUSED["soft"], loss=worst).to_frame().iloc[0, :2].tolist() == ["soft_threshold", "worst"]


def test_each_scenario_gives_what_it_would_alone():
    scenarios = {"fixed": MU, ("random", 5): lambda rng: rng.normal(size=5)}
    estimators, losses = {"ours": nm.james_stein, "raw": np.positive}, {"worst": worst}
    run = partial(nm.simulate_risk, sigma=1, replicates=20)
    result = run(estimators, scenarios, loss=losses, rng=np.random.default_rng(4))
    assert list(result.risk) == [(scenario, name, "worst") for scenario in scenarios for name in estimators]
    for (scenario, name, _), found in result.losses.items():
        assert_array_equal(found, run(estimators[name], scenarios[scenario], loss=worst, rng=4).losses)

    only = run(nm.james_stein, scenarios, rng=4)
    table = only.to_frame()
    assert list(table) == ["scenario", "estimator", "loss", "risk", "stderr"]
    expected = [[name, "james_stein", "squared_error", only.risk[name], only.stderr[name]] for name in scenarios]
    assert table.to_numpy().tolist() == expected


@pytest.mark.parametrize("size", [None, 8])
def test_each_replicate_has_its_own_sigma(size):
    seen = []

    def spy(z, sigma):
        seen.append((z.copy(), sigma))
        return z

    estimators = {"spy": spy, "ours": nm.sure_shrink, "rows": lambda z, sigma, axis: z / (1 + sigma)}
    result = nm.simulate_risk(estimators, MU, lambda rng: rng.uniform(1, 2, size), replicates=50, rng=0)
    assert len({np.sum(sigma) for _, sigma in seen}) == 50
    assert {np.shape(sigma) for _, sigma in seen} == {np.empty(size or ()).shape}
    for number, ((z, sigma), white) in enumerate(zip(seen, nm.normal((50, 8), rng=0), strict=True)):
        assert_array_equal(z, MU + sigma * white)
        assert_allclose(result.losses["ours"][number], squared(nm.sure_shrink(z, sigma), MU))
        assert_allclose(result.losses["rows"][number], squared(z / (1 + sigma), MU))


def test_posterior_means_are_those_of_a_loop(monkeypatch):
    monkeypatch.setattr("fastnmm._random.replicates.KEPT", 100)
    expected = [squared(nm.posterior_mean(z, 1), 4 * MU) for z in 4 * MU + nm.normal((30, 8), rng=0)]
    for options in {}, {"loss": squared}, {"workers": 3}:
        result = nm.simulate_risk(nm.posterior_mean, 4 * MU, 1, replicates=30, rng=0, **options)
        assert_allclose(result.losses, expected)


@pytest.mark.parametrize("scale", [1e-150, 1e-100, 1e100, 1e153])
def test_any_scale(scale):
    estimators = {"ours": nm.james_stein, "raw": np.positive}
    scaled, unit = (nm.simulate_risk(estimators, MU * each, each, rng=0).to_frame() for each in (scale, 1))
    assert_allclose(scaled[["risk", "stderr"]] / scale**2, unit[["risk", "stderr"]], rtol=1e-12)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_a_users_loss_at_any_scale(scale):
    scaled, unit = (nm.simulate_risk(nm.james_stein, MU * each, each, loss=worst, rng=0) for each in (scale, 1))
    assert_allclose(np.array(scaled[:2]) / scale, unit[:2], rtol=1e-12)


@pytest.mark.parametrize("random", [False, True])
def test_labelled_arguments_are_aligned(rng, random):
    names, sigma = list("abcdefgh"), np.linspace(1, 2, 8)
    cov, mu = np.diag(sigma) + 0.5, pd.Series(MU, names)
    labelled = partial(nm.soft_threshold, threshold=pd.Series(sigma, names)[::-1])
    plain = partial(nm.soft_threshold, threshold=sigma)
    for name, given, expected in [
        ("sigma", pd.Series(sigma, names)[::-1], sigma),
        ("cov", pd.DataFrame(cov, names, names).iloc[::-1], cov),
    ]:
        result = nm.simulate_risk(labelled, (lambda rng: mu) if random else mu, replicates=20, rng=0, **{name: given})
        assert_allclose(result.losses, nm.simulate_risk(plain, MU, replicates=20, rng=0, **{name: expected}).losses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": None}, "exactly one of sigma and cov"),
        ({"cov": np.eye(8)}, "exactly one of sigma and cov"),
        ({"sigma": None, "cov": np.eye(3)}, "cov has shape"),
        ({"mu": []}, "mu is empty"),
        ({"mu": lambda rng: np.zeros(rng.integers(3, 9))}, "mu returned shape"),
        ({"noise": "t"}, "noise must be a function"),
        ({"noise": lambda rng, shape: rng.normal()}, r"noise returned shape \(\)"),
        ({"noise": lambda rng, shape: np.full(shape, np.inf)}, "noise returned a NaN .* of replicate 0"),
        ({"mu": {}}, "mu is empty"),
        ({"mu": {"fine": MU, "holed": [np.nan]}}, "(?s)mu .*in scenario 'holed'"),
        ({"sigma": lambda rng: rng.normal(2)}, r"the sigma of replicate \d+ must be finite and at least 0"),
        ({"sigma": lambda rng: 1 if rng.random() < 0.5 else np.ones(8)}, "sigma returned shape"),
        ({"loss": {}}, "loss is empty"),
        ({"loss": "absolute"}, "loss must be callable"),
        ({"loss": np.subtract}, "loss 'subtract' must return one real number"),
        ({"loss": lambda estimate, mu: None}, "returned None for estimator 'james_stein' on replicate 0"),
        ({"loss": {"fdp": lambda estimate, mu: np.nan}}, "loss 'fdp' returned nan"),
        ({"estimator": partial(nm.soft_threshold, threshold=-1)}, "threshold must"),
        ({"estimator": lambda z: object()}, "result of estimator '<lambda>'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nm.simulate_risk(**{"estimator": nm.james_stein, "mu": MU, "sigma": 1, "rng": 0, **options})
