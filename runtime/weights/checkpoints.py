"""Gathers a checkpoint's tensors under their keys, from a file, an index of shards or a folder."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path, PurePath

from shapescript.runtime.errors import ArtifactError
from shapescript.runtime.weights.files import Contents, StoredTensor, open_file

# The first row that matches anything in a folder decides. The usual names come first, as other files lie beside them.
_NAMES = (
    ("model.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model.bin.index.json"),
    ("[!.]*.index.json",),
    ("[!.]*.safetensors",),
    ("[!.]*.pt", "[!.]*.pth", "[!.]*.bin", "[!.]*.ckpt"),
)
# What `transformers` calls the table of tokens.
_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "shared")


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[Contents]:
    file = _file_in(path) if path.is_dir() else path
    with contextlib.ExitStack() as closing:
        found = _open_shards(file, closing) if _is_index(file) else open_file(file, closing)
        ties = _recorded_ties(found) | _tied_head(found, file.with_name("config.json"))
        yield Contents(ties | found.entries, found.metadata)


def _file_in(folder: Path) -> Path:
    for patterns in _NAMES:
        found = sorted(path for pattern in patterns for path in folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(path.name for path in found)
            raise ArtifactError(f"{folder} holds {names}; give the path of one, or of the index if they are shards")
    raise FileNotFoundError(f"{folder} holds no .safetensors, .index.json, .pt, .pth, .bin or .ckpt file")


def _is_index(path: Path) -> bool:
    """A safetensors file may be called `.json` too. It starts with a length of 8 bytes, whose upper half is zeros."""
    with path.open("rb") as file:
        return path.suffix == ".json" and file.read(8)[4:] != bytes(4)


def _open_shards(path: Path, closing: contextlib.ExitStack) -> Contents:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"{path} is not valid JSON: {error}") from None
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
        raise ArtifactError(f"{path} is not an index of shards: it needs a `weight_map` from keys to file names")
    names = sorted(set(homes.values()))
    for name in names:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ArtifactError(f"{path} names a shard outside its folder: {name}")
    if lost := [name for name in names if not (path.parent / name).is_file()]:
        raise ArtifactError(f"{path} names shards that are missing: {', '.join(lost)}")
    shards = {name: open_file(path.parent / name, closing) for name in names}
    ties = {name: _recorded_ties(shard) for name, shard in shards.items()}
    entries = {key: entry for tied in ties.values() for key, entry in tied.items()}
    for key, name in homes.items():
        if not (entry := shards[name].entries.get(key) or ties[name].get(key)):
            raise ArtifactError(f"{path} says that `{key}` is in {name}, but it is not")
        entries[key] = entry
    return Contents(entries, metadata if isinstance(metadata := index.get("metadata"), dict) else {})


def _recorded_ties(found: Contents) -> dict[str, StoredTensor]:
    """Restores tied keys. `save_model` of safetensors and `huggingface_hub` note each that they drop, with its twin."""
    return {
        dropped: found.entries[kept]
        for dropped, kept in found.metadata.items()
        if isinstance(kept, str) and kept in found.entries
    }


def _tied_head(found: Contents, config: Path) -> dict[str, StoredTensor]:
    """Restores a head that is tied to the table of tokens. `transformers` drops it, and says so only in the config."""
    endings = tuple(f".{name}.weight" for name in _EMBEDDINGS)
    tables = {entry for key, entry in found.entries.items() if f".{key}".endswith(endings)}
    if len(tables) == 1 and config.is_file():
        with contextlib.suppress(OSError, ValueError):
            settings = json.loads(config.read_bytes())
            if isinstance(settings, dict) and settings.get("tie_word_embeddings") is True:
                return {"lm_head.weight": tables.pop()}
    return {}
