"""Choose the transform of y and the shape of the noise."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpframe.choice import transforms
from gpframe.choice.candidates import Candidate, Fitter, Structure
from gpframe.choice.residuals import NoiseFit, Residuals, Shape, fit_noise
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.noise import Noise
from gpframe.likelihoods.transforms import Transform
from gpframe.model.points import GaussianPoint
from gpframe.moments import Moments

import os
K = lambda n, d: float(os.environ.get(n, d))
_TRANSFORM_COST = K("TC", 3)


def residuals(candidate: Candidate) -> Residuals:
    data, found, likelihood = candidate.model.data, candidate.held_out, candidate.structure.likelihood
    z = likelihood.transform(data.given_y) if likelihood.transform else data.given_y
    arrays = (t.cpu().numpy() for t in (data.X, found.mean, found.variance + data.y_var, z - found.mean))
    return Residuals(*arrays, candidate.noise_var)


def transformed(structure: Structure, transform: Transform | None) -> Structure:
    likelihood = Flexible.of(transform, Noise())
    return Structure(structure.kernel, likelihood, likelihood.normalized(structure.data, None))


def reweighted(fitter, candidate, fit: NoiseFit):
    likelihood = Flexible.of(candidate.structure.likelihood.transform, fit.noise)
    logs = np.log([fit.noise_var])
    data = likelihood.bind(candidate.model.data.y.new_tensor(logs)).normalized(candidate.structure.data, candidate.held_out)
    return fitter.climb(Structure(candidate.structure.kernel, likelihood, data), candidate, {"noise_var": logs})


def best_transform(candidate, options):
    point = candidate.best.point or candidate.model.at(candidate.best.x)
    candidate.held_out
    s = transforms.scores(options, candidate.model.data.given_y, point._evaluation)
    candidate.best.point = None
    return s.cpu().numpy()


def score(c, fit):
    return fit.score + float(c.model.data.log_jacobian.sum())


def choose(fitter, c, log=lambda *a: None):
    y = c.model.data.given_y
    options = transforms.candidates(y, (float(y.min()), float(y.max())), "auto")
    fit = fit_noise(residuals(c), "auto", "auto")
    if options:
        costs = np.array([2.0 * (o.family != "power") for o in options])
        s = best_transform(c, [None, *options])
        gain = s[1:] - costs - s[0]
        i = int(gain.argmax())
        log("propose", options[i].describe(), round(gain[i], 1))
        if gain[i] > K("TS", -3):
            rival, tried = c, set()
            while i not in tried and len(tried) < 2:
                tried.add(i)
                st = transformed(c.structure, options[i])
                if K("SEARCH", 0) and rival is c: rival = fitter.search(st)
                else:
                    shift = math.log(float(st.data.y.var() / rival.structure.data.y.var()))
                    moved = {s.name: rival.logs[s.name] + shift for s in rival.model.space.slots if s.hyper.unit in ("variance", "noise")}
                    rival = fitter.climb(st, rival, moved)
                used = i
                i = int((best_transform(rival, options) - costs).argmax())
            other = fit_noise(residuals(rival), "auto", "auto")
            g = score(rival, other) - score(c, fit) - costs[used]
            log(options[used].describe(), round(g, 1))
            if g > _TRANSFORM_COST:
                c, fit = rival, other
    for _ in range(int(K("ROUNDS", 2))):
        if fit.shape.is_plain:
            break
        c = reweighted(fitter, c, fit)
        fit = fit_noise(residuals(c), "auto", "auto", fit.shape)
    log("curves", list(fit.shape.amplitudes), "K", len(fit.noise.weights), np.round(fit.shape.gains))
    return c, fit
