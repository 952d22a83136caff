"""The `.ssx` file: a zip of a JSON manifest and the files that it names by their SHA-256."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

from shapescript.runtime import _core, abi
from shapescript.runtime.abi import DeviceCode
from shapescript.runtime.atomic import write_whole
from shapescript.runtime.errors import ArtifactError, Json
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx.compiled import Compiled, CudaKernel

FORMAT = 3
_MANIFEST = "manifest.json"
_ZIP_START, _ZIP_END = b"PK\3\4", b"PK\5\6"
# A function's name, its dtype variables' dtypes, and the device.
Key = tuple[str, tuple[str, ...], str]


@dataclass(frozen=True)
class Artifact:
    """What a `.ssx` file holds. The cache stores other JSON as `interface` too."""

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
        own = {"architectures": architectures, "lines": k.lines, "candidate": k.candidate}
        return vars(k.triton) | own | {"source": stored(k.triton.source, "py")}

    entries = [
        {"function": name, "dtypes": dtypes, "device": device, "sites": code.sites, "externs": code.externs}
        | {
            "libraries": {cpu: stored(library, "so") for cpu, library in code.libraries.items()},
            "kernels": list(map(kernel, code.kernels)),
            "gradient": code.gradient,
            "choices": code.choices,
            "tunings": code.tunings,
            "workloads": code.workloads,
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
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in {_MANIFEST: json.dumps(manifest).encode(), **files}.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    write_whole(path, packed.getvalue())


def _check_suitable(manifest: Json, path: Path) -> None:
    """Refuses a file that this release or this CPU cannot run.

    The versions come first, as a newer file's other fields may mean anything.
    """
    if manifest["format"] > FORMAT or manifest["abi"] > abi.VERSION:
        versions = (
            f"format {manifest['format']} and ABI {manifest['abi']}; this one reads up to {FORMAT} and {abi.VERSION}"
        )
        raise ArtifactError(f"{path} was built by a newer ShapeScript, with {versions}")
    ours = _core.supported_cpus()
    for built in (entry["libraries"] for entry in manifest["code"]):
        if built and built.keys().isdisjoint(ours):
            problem = f"it was built for {', '.join(built)}, and this CPU runs {', '.join(ours)}"
            raise ArtifactError(f"{path} is for another architecture: {problem}; build it with `ssc --arch {ours[0]}`")


def _parse(archive: zipfile.ZipFile, path: Path) -> Artifact:
    def content(name: str) -> bytes:
        data = archive.read(name)
        if hashlib.sha256(data).hexdigest() != name.partition(".")[0]:
            raise ArtifactError(f"{path} is damaged: `{name}` does not match its checksum")
        return data

    def device_code(entry: Json) -> DeviceCode:
        return DeviceCode(content(entry.pop("cubin")), content(entry.pop("ptx")).decode(), **entry)

    def kernel(entry: Json) -> CudaKernel:
        architectures = {name: device_code(code) for name, code in entry.pop("architectures").items()}
        fields: Json = {name: tuple(value) if isinstance(value, list) else value for name, value in entry.items()}
        fields["source"] = content(entry["source"]).decode()
        lines, candidate = fields.pop("lines", ()), fields.pop("candidate", ())
        return CudaKernel(abi.TritonKernel(**fields), architectures, lines, candidate)

    manifest = json.loads(archive.read(_MANIFEST))
    _check_suitable(manifest, path)
    code = {
        (entry["function"], tuple(entry["dtypes"]), entry["device"]): Compiled(
            {cpu: content(name) for cpu, name in entry["libraries"].items()},
            entry["sites"],
            entry["externs"],
            list(map(kernel, entry["kernels"])),
            entry["gradient"],
            entry.get("choices", []),
            entry.get("tunings", []),
            entry.get("workloads", []),
        )
        for entry in manifest["code"]
    }
    return Artifact(manifest["interface"], Checks(manifest["checks"], manifest["value_checks"]), code)


def _diagnose(data: bytes, error: Exception) -> str:
    """Says why a file could not be read.

    A zip starts with the header of its first member, which here is the manifest, and ends with a record of 22 bytes.
    """
    signs = [_ZIP_START.startswith(data[:4]), _MANIFEST.encode().startswith(data[30:43])]
    has_end = data[-22:].startswith(_ZIP_END)
    if all(signs) and not has_end:
        return f"is truncated: it stops after {len(data):,} bytes"
    if not all(signs) and _MANIFEST.encode() not in data:
        return "is not a .ssx file; `ssc` makes one from a .ss file"
    return f"is damaged: {error!r}"


def read(path: Path) -> Artifact:
    data = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return _parse(archive, path)
    except (ArtifactError, MemoryError):
        raise
    except Exception as error:  # One changed byte can make `zipfile` raise nearly anything.
        raise ArtifactError(f"{path} {_diagnose(data, error)}") from None
