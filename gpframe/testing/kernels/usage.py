"""Check that a kernel takes what gpframe gives it: batches, other devices, new values and a model file."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from gpframe.plugins.expressions import parse
from gpframe.testing.assertions import close, require
from gpframe.testing.kernels.cases import ROWS, Case


def batches(case: Case) -> None:
    kernel, X = case.variants[0], case.X[:30].reshape(3, 10, -1)
    message = "it does not take a leading batch axis, which the neighbors solver needs. Use .mT and negative axes"
    try:
        together = kernel(X[:, :4], X)
    except (RuntimeError, IndexError, ValueError) as error:
        raise AssertionError(f"{message} ({error})") from error
    require(close(together, torch.stack([kernel(rows[:4], rows) for rows in X])), message)


def dtype_and_device(case: Case) -> None:
    rounded = case.X.float().double()
    expected = case.variants[0](rounded, rounded)
    require(expected.dtype == torch.float64, f"float64 rows give the dtype {expected.dtype}")
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        X = case.X.to(device, torch.float32)
        try:
            # A tensor that is made without naming a device lands on this one, and so shows up without a GPU.
            with torch.device("meta"):
                K, diagonal = case.kernel.compute(X), case.kernel.compute_diag(X)
        except (RuntimeError, NotImplementedError) as error:
            raise AssertionError(
                f"it makes tensors off the rows' device. Use X.new_tensor and the like ({error})"
            ) from error
        require(
            K.device == diagonal.device == X.device,
            "it makes tensors off the rows' device. Use X.new_tensor and the like",
        )
        require(
            K.dtype == torch.float32 and close(K.cpu(), expected.float(), 1e-3),
            "it is wrong for the dtype float32",
        )


def parameters(case: Case) -> None:
    kernel, params = case.kernel.copy(), case.variants[1].bound_params()
    kernel.set_params(params)
    require(np.allclose(kernel.get_params(), params), "get_params does not return what set_params was given")
    same = close(kernel.compute(case.X), case.kernel.bind(params)(case.X, case.X))
    require(same, "set_params does not reach its formula")


def saving(case: Case) -> None:
    from gpframe.estimators.loading import load
    from gpframe.estimators.regressor import GPRegressor

    kernel, y = case.kernel.copy(), np.sin(np.arange(ROWS))
    kernel.set_params(case.variants[1].bound_params())
    with tempfile.TemporaryDirectory() as folder:
        require(
            close(parse("kernel", repr(kernel)).compute(case.X), kernel.compute(case.X)),
            "its repr does not rebuild it",
        )
        model = GPRegressor(kernel, inference=None, noise_var=0.1).fit(case.X, y)
        model.save(path := Path(folder, "model.gpf"))
        require(
            close(load(path).predict(case.X), model.predict(case.X)),
            "it predicts otherwise after saving and loading",
        )
