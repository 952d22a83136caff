"""The `.ssx` file: a zip of a JSON manifest and the files that it names by their SHA-256."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from shapescript.runtime import abi
from shapescript.runtime.compiled import Compiled, CudaKernel, DeviceCode
from shapescript.runtime.errors import ArtifactError, Json
from shapescript.runtime.settings import Checks

FORMAT = 1
_MANIFEST = "manifest.json"
# A function's name, its dtype variables' dtypes, and the device.
Key = tuple[str, tuple[str, ...], str]


@dataclass(frozen=True)
class Artifact:
    interface: Json
    checks: Checks
    code: dict[Key, Compiled]


def write(artifact: Artifact, path: Path) -> None:
    """The file appears whole or not at all."""
    files: dict[str, bytes] = {}

    def stored(content: bytes | str, suffix: str) -> str:
        data = content.encode() if isinstance(content, str) else content
        name = f"{hashlib.sha256(data).hexdigest()}.{suffix}"
        files[name] = data
        return name

    def device_code(code: DeviceCode) -> Json:
        return vars(code) | {"cubin": stored(code.cubin, "cubin"), "ptx": stored(code.ptx, "ptx")}

    def kernel(k: CudaKernel) -> Json:
        architectures = {name: device_code(code) for name, code in k.architectures.items()}
        return vars(k.triton) | {"source": stored(k.triton.source, "py"), "architectures": architectures}

    entries = [
        {"function": name, "dtypes": dtypes, "device": device, "sites": code.sites, "externs": code.externs}
        | {
            "libraries": {cpu: stored(library, "so") for cpu, library in code.libraries.items()},
            "kernels": list(map(kernel, code.kernels)),
            "gradient": code.gradient,
        }
        for (name, dtypes, device), code in artifact.code.items()
    ]
    manifest = {
        "format": FORMAT,
        "abi": abi.VERSION,
        **vars(artifact.checks),
        "interface": artifact.interface,
        "code": entries,
    }
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, data in {_MANIFEST: json.dumps(manifest).encode(), **files}.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _parse(archive: zipfile.ZipFile, path: Path) -> Artifact:
    def content(name: str) -> bytes:
        data = archive.read(name)
        if hashlib.sha256(data).hexdigest() != name.partition(".")[0]:
            raise ArtifactError(f"{path} is damaged: `{name}` does not match its checksum")
        return data

    def device_code(entry: Json) -> DeviceCode:
        return DeviceCode(
            content(entry["cubin"]), content(entry["ptx"]).decode(), entry["threads"], entry["shared_bytes"]
        )

    def kernel(entry: Json) -> CudaKernel:
        architectures = {name: device_code(code) for name, code in entry.pop("architectures").items()}
        fields: Json = {name: tuple(value) if isinstance(value, list) else value for name, value in entry.items()}
        fields["source"] = content(entry["source"]).decode()
        return CudaKernel(abi.TritonKernel(**fields), architectures)

    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] > FORMAT or manifest["abi"] > abi.VERSION:
        versions = (
            f"format {manifest['format']} and ABI {manifest['abi']}; this one reads up to {FORMAT} and {abi.VERSION}"
        )
        raise ArtifactError(f"{path} was built by a newer ShapeScript, with {versions}")
    code = {
        (entry["function"], tuple(entry["dtypes"]), entry["device"]): Compiled(
            {cpu: content(name) for cpu, name in entry["libraries"].items()},
            entry["sites"],
            entry["externs"],
            list(map(kernel, entry["kernels"])),
            entry["gradient"],
        )
        for entry in manifest["code"]
    }
    return Artifact(manifest["interface"], Checks(manifest["checks"], manifest["value_checks"]), code)


def read(path: Path) -> Artifact:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _parse(archive, path)
        except ArtifactError:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            OSError,
            EOFError,
            RuntimeError,
            LookupError,
            ValueError,
            TypeError,
        ) as error:
            raise ArtifactError(f"{path} is truncated, damaged or not a .ssx file: {error}") from None
