"""Do the intervals of scores, and the verdicts of compare, hold over simulated studies?"""

import argparse
import logging

import numpy as np
import pandas as pd

from ucvme.comparing import Ridge, difference
from ucvme.fitting import read_job, run_job
from ucvme.inference.held_out import held_out_rows

PATIENTS, POPULATION = 40, 3000


def patients(count: int, rng: np.random.Generator) -> pd.DataFrame:
    """One to six rows each, which share most of their error. `a` and `b` tell equally much."""
    patient = np.repeat(np.arange(count), rng.integers(1, 7, count))

    def draw() -> np.ndarray:
        return 0.8 * rng.normal(size=count)[patient] + 0.6 * rng.normal(size=len(patient))

    signal = draw()
    columns = {"a": signal + 0.5 * draw(), "b": signal + 0.5 * draw(), "y": signal + 0.5 * draw()}
    return pd.DataFrame(columns).assign(patient=patient)


def study(seed: int) -> dict[str, bool]:
    rng = np.random.default_rng(seed)
    train, test, population = (patients(n, rng) for n in (PATIENTS, PATIENTS, POPULATION))
    arms = []
    for feature in ("a", "b"):
        settings = {"target": "y", "group": "patient", "features": feature, "seed": seed}
        job = read_job(train, None, None, settings)
        model = run_job(job, learner=Ridge())
        arms.append(held_out_rows(model, job.samples))
    truth = (model.predict(population)["prediction"] - population["y"]).abs().mean()

    def holds(interval: list[float], value: float) -> bool:
        return interval[0] <= value <= interval[1]

    gap = difference(arms[0], arms[1], model.prefixes)["difference_interval"]
    return {
        "MAE held, on new groups": holds(model.evaluate(test)["mae_interval"], truth),
        "MAE held, out of fold": holds(model.evaluate(train)["mae_interval"], truth),
        "A difference where there is none": not holds(gap, 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200)
    logging.disable(logging.WARNING)
    results = pd.DataFrame(map(study, range(parser.parse_args().studies)))
    print(results.mean().to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
