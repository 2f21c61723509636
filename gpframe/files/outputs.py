"""A model of several outputs in a file: the user's table, and each separate or joint fit under a number of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpframe.data.layout import Layout
from gpframe.data.outputs import Table
from gpframe.files import fits
from gpframe.likelihoods.transforms import Transform
from gpframe.posterior.coupled import Group
from gpframe.posterior.outputs import Outputs

_TABLE = ("X", "Y", "y_var", "log_exposure")


def parts_of(fit: Outputs) -> tuple[dict[str, Any], dict[str, Tensor]]:
    table, each = fit.table, [*fit.separate.values(), *(group.fit for group in fit.groups)]
    groups = [[g.outputs, [t and t.model_dump() for t in g.transforms], g.scales] for g in fit.groups]
    facts: dict[str, Any] = {"outputs": table.names, "columns": table.layout.columns, "separate": list(fit.separate)}
    facts |= {"groups": groups, "reasons": fit.reasons, "fits": [fits.facts_of(own) for own in each]}
    tensors = {f"table/{name}": value for name, value in vars(table).items() if name in _TABLE and value is not None}
    tensors |= {"correlation": torch.from_numpy(fit.correlation), **table.layout.stored()}
    for index, own in enumerate(each):
        tensors |= {f"fits/{index}/{name}": tensor for name, tensor in fits.tensors_of(own).items()}
    return facts, tensors


def restore(header: Mapping[str, Any], tensors: Mapping[str, Tensor], device: torch.device) -> Outputs:
    each = [fits.restore(own, fits.under(f"fits/{i}/", tensors), device) for i, own in enumerate(header["fits"])]
    layout, count = Layout(header["columns"]).restored(tensors), len(header["separate"])
    groups = [
        Group(fit, outputs, tuple(values and Transform(**values) for values in transforms), scales)
        for fit, (outputs, transforms, scales) in zip(each[count:], header["groups"], strict=True)
    ]
    table = Table(**fits.under("table/", tensors), layout=layout, names=header["outputs"])
    separate = dict(zip(header["separate"], each[:count], strict=True))
    return Outputs(table, separate, groups, tensors["correlation"].cpu().numpy(), header["reasons"])
