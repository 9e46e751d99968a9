"""Rounding a matrix so that its outputs, and not its weights, stay close (Frantar et al., 2022).

Columns are rounded one at a time, and each takes over what it can of the errors before it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgellm.bundle.manifest import BLOCK
from edgellm.quant.blocks import Blocks, blocked, rtn_scales

# Correlations seen in a few thousand tokens are partly chance, so they are shrunk by this much.
_DAMPING = 0.05
_COLUMNS_AT_ONCE = 64
_SEARCHED_VALUES = 1 << 17  # at a time, so that they stay in cache
_SCALE_FACTORS = (0.82, 0.86, 0.9, 0.94, 0.97, 1.0, 1.03, 1.07, 1.12)


@dataclass(frozen=True)
class Factored:
    """The mean of x x^T over a matrix's inputs, as lower @ lower.T, weakest input first."""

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


def searched_scales(weight: Tensor, bits: int, costs: Tensor) -> Tensor:
    """For each block, the scale that gives the least squared error, weighted by `costs`."""
    zero, costs, found = 2 ** (bits - 1), blocked(costs[None] / costs.max()), []
    factors = weight.new_tensor(_SCALE_FACTORS if bits < 8 else (1.0, 1.01))
    for blocks in blocked(weight).split(max(1, _SEARCHED_VALUES // weight.shape[1])):
        plain = rtn_scales(blocks, bits)
        unit = blocks / torch.where(plain == 0, 1, plain)[..., None]
        errors = [
            (
                (unit / f).round_().clamp_(-zero, zero - 1).mul_(f).sub_(unit).square_().mul_(costs)
            ).sum(2)
            for f in factors
        ]
        found.append(plain * factors[torch.stack(errors, dim=2).argmin(2)])
    return torch.cat(found).half()


def gptq_quantize(weight: Tensor, bits: int, inputs: Factored) -> Blocks:
    zero, order, lower = 2 ** (bits - 1), inputs.order, inputs.lower
    scales = searched_scales(weight, bits, inputs.pivots)
    steps = scales.float().T.contiguous()
    inverses = torch.where(steps == 0, 0, 1 / steps)
    # Each column of the weight is a row here. `errors` holds the column itself until it is done.
    errors, block_of = weight.T[order], (order // BLOCK).tolist()
    codes = torch.empty_like(errors, memory_format=torch.contiguous_format)
    errors = errors.contiguous()
    for end in range(len(order), 0, -_COLUMNS_AT_ONCE):
        first = max(0, end - _COLUMNS_AT_ONCE)
        feedback = (lower[first:, first:end] / lower.diagonal()[first:end]).T.contiguous()
        targets = torch.addmm(errors[first:end], feedback[:, end - first :], errors[end:])
        for at in reversed(range(end - first)):
            column, recent = first + at, feedback[at, at + 1 : end - first]
            target = targets[at].addmv_(errors[column + 1 : end].T, recent)
            target.mul_(inverses[block_of[column]]).round_().clamp_(-zero, zero - 1)
            errors[column].addcmul_(target, steps[block_of[column]], value=-1)
        codes[order[first:end]] = targets
    return Blocks(blocked(codes.T).add(zero).to(torch.uint8).cpu(), scales.cpu(), bits)
