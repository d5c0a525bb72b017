"""The settings that tell a device how to train, and how to encode what it sends."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from fedwatt_wire.schema import (
    Amount,
    ConflictError,
    Count,
    PositiveAmount,
    PositiveCount,
    Rule,
    SchemaError,
    between,
    omit_if_default,
)

Encoding = Literal["none", "fp16", "int8"]
Beta = Annotated[float, Rule("from 0 to below 1", lambda beta: 0 <= beta < 1)]
DEFAULT_LR = {"sgd": 0.05, "adamw": 0.001}  # by `LocalConfig.optimizer`


@dataclass(frozen=True)
class LocalConfig:
    """How a device trains in one session. Without `steps` it runs `epochs` passes over the data, by default one.

    `proximal_mu` is FedProx's coefficient. `holdout` is the share of its rows that a device scores instead of training
    on. `lr` defaults to 0.05 for SGD and to 0.001 for AdamW, whose `beta1`, `beta2` and `eps` default as in PyTorch.
    `clip_norm` limits the L2 norm of each step's gradient. `flip` mirrors half of the training pictures, and `crop`
    is the largest share of a picture's area that a random crop cuts away.

    The coordinator applies `lr_schedule` and `warmup_versions` itself, and sends each session the resulting `lr`. Every
    other key is also a capability; see `fedwatt_wire.capabilities` before adding one.
    """

    batch_size: PositiveCount = 32
    steps: PositiveCount | None = None
    epochs: PositiveCount | None = None
    lr: Amount = math.nan  # stands for the optimiser's default, which `__post_init__` fills in
    momentum: Annotated[float, between(0, 1)] = 0.0
    weight_decay: Amount = 0.0
    proximal_mu: Amount = 0.0
    holdout: Annotated[float, between(0, 0.9)] = 0.0
    optimizer: Literal["sgd", "adamw"] = "sgd"
    beta1: Beta | None = None
    beta2: Beta | None = None
    eps: Annotated[float, between(1e-30, 1)] | None = None
    clip_norm: PositiveAmount | None = None
    flip: bool = False
    crop: Annotated[float, between(0, 0.9)] = 0.0
    lr_schedule: Literal["constant", "cosine", "linear"] = "constant"
    warmup_versions: Count = 0

    def __post_init__(self) -> None:
        if self.steps and self.epochs:
            raise SchemaError("has both steps and epochs; keep one")
        if math.isnan(self.lr):
            object.__setattr__(self, "lr", DEFAULT_LR[self.optimizer])
        if self.optimizer == "adamw" and self.momentum:
            raise ConflictError('momentum has no effect with optimizer = "adamw"; drop it, or set beta1')
        for key in "beta1", "beta2", "eps":
            if self.optimizer != "adamw" and getattr(self, key) is not None:
                raise ConflictError(f'{key} has no effect unless optimizer = "adamw"; set that, or drop it')

    @property
    def needs_gradients(self) -> bool:
        """Whether a step needs more than the SGD that is built into the graphs; see `fedwatt_agent.optimizers`."""
        return self.optimizer != "sgd" or self.clip_norm is not None


omit_if_default(
    LocalConfig, "optimizer", "beta1", "beta2", "eps", "clip_norm", "lr_schedule", "warmup_versions", "flip", "crop"
)


@dataclass(frozen=True)
class Compression:
    """How deltas (`upload`) and weights (`download`) are encoded for transfer.

    With `error_feedback`, a device keeps what rounding lost from a delta, the residual, and adds it to its next delta.
    """

    upload: Encoding = "none"
    download: Encoding = "none"
    error_feedback: bool = True

    @property
    def keeps_residual(self) -> bool:
        """Whether a device carries rounding errors over to its next session. float16 loses too little to need that."""
        return self.error_feedback and self.upload == "int8"


@dataclass(frozen=True)
class Personalisation:
    """What a session does for the device's personal model.

    `local` has the positions, in the manifest's weights, of the tensors that stay on the device. `fine_tuning` is how
    it trains the final model for itself. With `only_if_untrained`, it does so only if it has no local tensors yet.
    A delivery `uses_data` if the device is to score and fine-tune. Otherwise it only puts its local tensors in.
    """

    local: tuple[Count, ...] = ()
    fine_tuning: LocalConfig | None = None
    only_if_untrained: bool = False
    uses_data: bool = False
