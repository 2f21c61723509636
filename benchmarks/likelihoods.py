"""The classifier beside scikit-learn's, and Student's t beside the Gaussian under outliers."""

import argparse
import warnings
from functools import partial

import numpy as np
from common import announce, arguments, once, row
from sklearn import datasets
from sklearn.gaussian_process import GaussianProcessClassifier, kernels
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import gpframe as gp


def probabilities(model: object, X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    return model.fit(X, y).predict_proba(X_test)


def classes(args: argparse.Namespace) -> None:
    """scikit-learn gets standardised columns and a scaled RBF that starts near its optimum."""
    row("Data", "Model", "Seconds", "Log loss", "Accuracy", "scikit-learn's time over this")
    gp.GPClassifier().fit(*datasets.load_iris(return_X_y=True))
    for name in ("breast_cancer", "wine", "digits"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        X, X_test, y, y_test = train_test_split(X, y, random_state=args.split, stratify=y)
        scaled = StandardScaler().fit(X).transform
        models = {
            "scikit-learn": (GaussianProcessClassifier(10 * kernels.RBF(X.shape[1] ** 0.5)), scaled),
            "gpframe, RBF": (gp.GPClassifier(gp.RBF(), device=args.device), scaled),
            "gpframe, default": (gp.GPClassifier(device=args.device), np.asarray),
        }
        seconds = {}
        for title, (model, prepare) in models.items():
            seconds[title], found = once(partial(probabilities, model, prepare(X), y, prepare(X_test)))
            scores = f"{log_loss(y_test, found):.3f}", f"{np.mean(found.argmax(1) == y_test):.3f}"
            row(name, title, f"{seconds[title]:.2f}", *scores, f"{seconds['scikit-learn'] / seconds[title]:.1f}")


def outliers(args: argparse.Namespace) -> None:
    """200 rows of a sine with noise of 0.1, of which 5% are moved by 3 to 10. Means over ten seeds."""
    row("Likelihood", "RMSE against the true function")
    grid = np.linspace(-3, 3, 300)[:, None]
    for likelihood in ("gaussian", "student_t"):
        errors = []
        for rng in map(np.random.default_rng, range(10)):
            X = rng.uniform(-3, 3, (200, 1))
            y = np.sin(2 * X[:, 0]) + 0.1 * rng.normal(size=200)
            y[:10] += rng.choice([-1, 1], 10) * rng.uniform(3, 10, 10)
            model = gp.GPRegressor(gp.Matern(ard=True), inference="map", likelihood=likelihood, device=args.device)
            found = model.fit(X, y).predict(grid)
            errors.append(np.sqrt(np.mean((found - np.sin(2 * grid[:, 0])) ** 2)))
        row(likelihood, f"{np.mean(errors):.3f}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    parts = {"outliers": outliers, "classes": classes}
    args = arguments(__doc__, list(parts))
    announce(["torch", "scikit-learn"])
    for part in args.only:
        parts[part](args)
