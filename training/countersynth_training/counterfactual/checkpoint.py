"""A run's whole state in one safetensors file, replaced atomically."""

import json
import math
from collections import defaultdict
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from countersynth_training.counterfactual.recipe import Recipe
from napari_countersynth.errors import InputError
from napari_countersynth.files import staged_file

CHECKPOINT_FILE = "checkpoint.safetensors"
_FORMAT_VERSION = 1


class RunState(BaseModel, ser_json_inf_nan="constants"):
    format_version: int = _FORMAT_VERSION
    recipe: Recipe
    cohort_sha256: str
    step: int = 0
    best_step: int = 0
    best_score: float = math.inf


def save_checkpoint(path: Path, state: RunState, networks: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    tensors = {f"networks/{name}": tensor for name, tensor in networks.state_dict().items()}
    for index, moments in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in moments.items()}
    with staged_file(path, overwrite=True) as scratch:
        packed = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(packed, scratch, metadata={"state": state.model_dump_json()})


def read_state(path: Path) -> RunState:
    try:
        with safetensors.safe_open(path, "pt") as file:
            fields = json.loads(file.metadata()["state"])
        if fields["format_version"] <= _FORMAT_VERSION:
            return RunState.model_validate(fields)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Start again with --overwrite, or in another folder.") from error
    raise InputError(f"{path} was written by a newer release. Upgrade to resume it.")


def restore(path: Path, networks: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    weights: dict[str, Tensor] = {}
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    for key, tensor in safetensors.torch.load_file(path).items():
        kind, *name = key.split("/")
        if kind == "networks":
            weights[name[0]] = tensor
        else:
            # Laid out in memory as its parameter is, or the optimiser would round differently than before.
            like = parameters[int(name[0])] if tensor.ndim else tensor
            moments[int(name[0])][name[1]] = torch.empty_like(like).copy_(tensor)
    networks.load_state_dict(weights)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(moments)})
