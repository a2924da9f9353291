"""Getting an encoder by name. Indexes that use the same model share it."""

from __future__ import annotations

import os
import threading
from weakref import WeakValueDictionary

from iter_plugins.core.errors import needs_extra
from iter_plugins.core.profile import Profile
from iter_plugins.core.source import Encoder
from iter_plugins.encoders.checkpoints import find_checkpoint, loading
from iter_plugins.encoders.profiles import profile_of
from iter_plugins.encoders.server import EmbeddingServer

Model = str | os.PathLike[str] | EmbeddingServer
_loaded: WeakValueDictionary[tuple[object, ...], Encoder] = WeakValueDictionary()
_lock = threading.Lock()


def load_encoder(
    model: Model,
    revision: str | None = None,
    profile: Profile | None = None,
    device: str | None = None,
) -> Encoder:
    if isinstance(model, EmbeddingServer):
        with needs_extra("openai"):
            from iter_plugins.encoders.remote import RemoteEncoder
        return RemoteEncoder(model, profile)
    checkpoint = find_checkpoint(model, revision)
    with _lock, loading(checkpoint.name):
        profile = profile or profile_of(checkpoint.name, checkpoint.folder)
        key = (checkpoint, profile, device)
        encoder = _loaded.get(key)
        if encoder is None:
            from iter_plugins.encoders.local import LocalEncoder

            encoder = _loaded[key] = LocalEncoder(checkpoint, profile, device)
        return encoder
