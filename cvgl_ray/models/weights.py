"""Encoders to and from model folders. Nothing here runs pickled code."""

from __future__ import annotations

from typing import Any

import safetensors.torch
import torch

from cvgl_ray import formats, storage
from cvgl_ray.errors import InputError
from cvgl_ray.models.encoder import VIEWS, Encoder
from cvgl_ray.models.heads import Safa
from cvgl_ray.models.settings import ModelSettings
from cvgl_ray.models.stored import RECORD, WEIGHTS, StoredModel, find_model


def serialize(tensors: dict[str, torch.Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def save_encoder(encoder: Encoder, folder: str, recipe: dict[str, Any]) -> None:
    data = serialize(encoder.state_dict())
    storage.write_bytes(storage.join(folder, WEIGHTS), data)
    fields = {"architecture": encoder.architecture.model_dump(), "fingerprint": formats.digest(data), "recipe": recipe}
    formats.write_record(storage.join(folder, RECORD), "model", fields)


def load_weights(encoder: Encoder, model: StoredModel) -> Encoder:
    path = storage.join(model.folder, WEIGHTS)
    data = storage.read_bytes(path)
    if formats.digest(data) != model.fingerprint:
        raise InputError(f"{path} is damaged: it does not have the fingerprint that {RECORD} records.")
    try:
        encoder.load_state_dict(safetensors.torch.load(data))
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this model: {str(error)[:400]}") from error
    return encoder


def load_encoder(model: StoredModel) -> Encoder:
    return load_weights(Encoder(model.architecture), model)


def initial_encoder(settings: ModelSettings, seed: int) -> Encoder:
    """The encoder that a run starts from."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if settings.start_from:
            return load_weights(Encoder(settings.architecture()), find_model(storage.absolute(settings.start_from)))
        weights = settings.weights and storage.absolute(settings.weights)
        encoder = Encoder(settings.architecture(), pretrained=settings.pretrained, weights=weights)
    for view in VIEWS if settings.compass else ():
        head = encoder.heads[view]
        assert isinstance(head, Safa)
        head.attend_by_bearing(settings.size(view), panorama=view == "query")
    return encoder
