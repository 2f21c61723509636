"""Check that a kernel takes what gpframe gives it: batches, other devices, new values and a model file."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpframe.plugins.expressions import parse
from gpframe.testing.assertions import close, require
from gpframe.testing.kernels.cases import ROWS, Case


def _same(a: Any, b: Any) -> bool:
    """For tensors, or for the arrays that a table of sequences gives."""
    return close(torch.as_tensor(a), torch.as_tensor(b))


def batches(case: Case) -> None:
    kernel, X = case.variants[0], case.X[:30].reshape(3, 10, -1)
    message = "it does not take a leading batch axis, which the neighbors solver needs. Use .mT and negative axes"
    try:
        together = kernel(X[:, :4], X)
    except (RuntimeError, IndexError, ValueError) as error:
        raise AssertionError(f"{message} ({error})") from error
    require(close(together, torch.stack([kernel(rows[:4], rows) for rows in X])), message)


def dtype_and_device(case: Case) -> None:
    has_keys = bool(case.kernel.input_layout.keys)  # The key of a sequence needs all of float64's digits.
    dtype = torch.float64 if has_keys else torch.float32
    rounded = case.X.to(dtype).double()
    expected = case.variants[0](rounded, rounded)
    require(expected.dtype == torch.float64, f"float64 rows give the dtype {expected.dtype}")
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        X = case.X.to(device, dtype)
        bound = case.kernel.bind(case.params.to(device))
        try:
            # A tensor that is made without naming a device lands on this one, and so shows up without a GPU.
            with torch.device("meta"):
                K = bound(X, X) if has_keys else case.kernel.compute(X)
                diagonal = bound.diag(X) if has_keys else case.kernel.compute_diag(X)
        except (RuntimeError, NotImplementedError) as error:
            raise AssertionError(
                f"it makes tensors off the rows' device. Use X.new_tensor and the like ({error})"
            ) from error
        require(
            K.device == diagonal.device == X.device,
            "it makes tensors off the rows' device. Use X.new_tensor and the like",
        )
        require(
            K.dtype == dtype and close(K.cpu(), expected.to(dtype), 1e-3),
            "it is wrong for the dtype float32",
        )


def parameters(case: Case) -> None:
    kernel, params = case.kernel.copy(), case.variants[1].bound_params()
    kernel.set_params(params)
    require(np.allclose(kernel.get_params(), params), "get_params does not return what set_params was given")
    same = _same(kernel.compute(case.table), case.kernel.bind(params)(case.X, case.X))
    require(same, "set_params does not reach its formula")


def saving(case: Case) -> None:
    from gpframe.estimators.loading import load
    from gpframe.estimators.regressor import GPRegressor

    kernel, y = case.kernel.copy(), np.sin(np.arange(ROWS))
    kernel.set_params(case.variants[1].bound_params())
    with tempfile.TemporaryDirectory() as folder:
        require(
            _same(parse("kernel", repr(kernel)).compute(case.table), kernel.compute(case.table)),
            "its repr does not rebuild it",
        )
        model = GPRegressor(kernel, inference=None, noise_var=0.1).fit(case.table, y)
        model.save(path := Path(folder, "model.gpf"))
        require(
            _same(load(path).predict(case.table), model.predict(case.table)),
            "it predicts otherwise after saving and loading",
        )
