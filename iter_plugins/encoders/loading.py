"""Getting an encoder by name. Indexes that use the same model share it."""

from __future__ import annotations

import os
import threading
from weakref import WeakValueDictionary

from iter_plugins.core.profile import Profile
from iter_plugins.core.source import Encoder
from iter_plugins.encoders.checkpoints import find_checkpoint, loading
from iter_plugins.encoders.profiles import profile_of

_loaded: WeakValueDictionary[tuple[object, ...], Encoder] = WeakValueDictionary()
_lock = threading.Lock()


def load_encoder(
    model: str | os.PathLike[str],
    revision: str | None = None,
    profile: Profile | None = None,
    device: str | None = None,
) -> Encoder:
    checkpoint = find_checkpoint(model, revision)
    with _lock, loading(checkpoint.name):
        profile = profile or profile_of(checkpoint.name, checkpoint.folder)
        key = (checkpoint, profile, device)
        encoder = _loaded.get(key)
        if encoder is None:
            from iter_plugins.encoders.local import LocalEncoder

            encoder = _loaded[key] = LocalEncoder(checkpoint, profile, device)
        return encoder
