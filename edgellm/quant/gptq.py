"""GPTQ: quantizing a matrix so that its outputs stay close, not its weights (Frantar et al., 2022).

Columns are quantized one at a time, and each makes up for what it can of the errors before it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgellm.bundle.formats import WeightFormat
from edgellm.quant.blocks import Blocks, blocked, rtn_scales

# Correlations seen in a few thousand tokens are partly chance, so they are shrunk by this much.
_DAMPING = 0.05
_COLUMNS_AT_ONCE = 64
_SEARCHED_VALUES = 1 << 17  # at a time, so that they stay in cache
_SCALE_FACTORS = (0.82, 0.86, 0.9, 0.94, 0.97, 1.0, 1.03, 1.07, 1.12)


@dataclass(frozen=True)
class Factored:
    """The damped Hessian of a matrix's inputs, as lower @ lower.T, weakest input first."""

    order: Tensor
    lower: Tensor

    @classmethod
    def of(cls, hessian: Tensor) -> "Factored":
        energy = hessian.diagonal()
        # An input that calibration never saw still counts for something.
        floor = energy.median().clamp(min=float(energy.mean()) * 1e-4 + 1e-30)
        order = energy.argsort()
        damped = hessian[order][:, order]
        damped.diagonal().add_(_DAMPING * (energy[order] + floor))
        return cls(order, torch.linalg.cholesky(damped))

    @property
    def pivots(self) -> Tensor:
        """What each column's squared error costs, once the others have made up for it."""
        return self.lower.diagonal().square()[self.order.argsort()]


def searched_scales(weight: Tensor, format: WeightFormat, costs: Tensor) -> Tensor:
    """For each group, the scale that gives the least squared error, weighted by `costs`."""
    low, high = -format.zero_point, format.zero_point - 1
    costs = blocked(costs[None] / costs.max(), format.group_size)
    factors = weight.new_tensor(_SCALE_FACTORS if format.bits < 8 else (1.0, 1.01))
    found = []
    rows_at_once = max(1, _SEARCHED_VALUES // weight.shape[1])
    for groups in blocked(weight, format.group_size).split(rows_at_once):
        plain = rtn_scales(groups, format)
        unit = groups / torch.where(plain == 0, 1, plain)[..., None]
        errors = [
            (unit / f).round_().clamp_(low, high).mul_(f).sub_(unit).square_().mul_(costs).sum(2)
            for f in factors
        ]
        found.append(plain * factors[torch.stack(errors, dim=2).argmin(2)])
    return torch.cat(found).to(getattr(torch, format.dtype))


def gptq_quantize(weight: Tensor, format: WeightFormat, inputs: Factored) -> Blocks:
    low, high = -format.zero_point, format.zero_point - 1
    order = inputs.order
    lower = inputs.lower
    scales = searched_scales(weight, format, inputs.pivots)
    steps = scales.float().T.contiguous()
    inverses = torch.where(steps == 0, 0, 1 / steps)
    # Each column of the weight is a row here. `errors` holds the column itself until it is done.
    errors = weight.T[order].contiguous()
    group_of = (order // format.group_size).tolist()
    codes = torch.empty_like(errors)
    for end in range(len(order), 0, -_COLUMNS_AT_ONCE):
        first = max(0, end - _COLUMNS_AT_ONCE)
        feedback = (lower[first:, first:end] / lower.diagonal()[first:end]).T.contiguous()
        targets = torch.addmm(errors[first:end], feedback[:, end - first :], errors[end:])
        for at in reversed(range(end - first)):
            column = first + at
            recent = feedback[at, at + 1 : end - first]
            target = targets[at].addmv_(errors[column + 1 : end].T, recent)
            target.mul_(inverses[group_of[column]]).round_().clamp_(low, high)
            errors[column].addcmul_(target, steps[group_of[column]], value=-1)
        codes[order[first:end]] = targets
    codes = blocked(codes.T, format.group_size).add(format.zero_point)
    return Blocks(codes.to(torch.uint8).cpu(), scales.cpu(), format)
