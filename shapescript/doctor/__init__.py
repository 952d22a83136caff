"""`shapescript doctor`: says what is installed, and whether compiled code is right on each device."""

from __future__ import annotations

import platform
import shutil
from importlib import metadata

_PACKAGES = {"ShapeScript": "shapescript", "PyTorch": "torch", "Triton": "triton", "torch-mlir": "torch-mlir"}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _driver() -> str | None:
    """The CUDA version that the NVIDIA driver supports, if there is a driver and it has a GPU."""
    from shapescript.runtime import _core
    from shapescript.runtime.cuda import architectures, gpu

    try:
        return architectures.show_version(_core.Driver.open(gpu.DRIVER).version())
    except RuntimeError:
        return None


def _why_no_gpu(driver: str) -> str:
    """For a machine that has a driver."""
    import torch

    if torch.version.cuda is None:
        return "this PyTorch was built for the CPU only, so the GPU cannot be used; install one for CUDA"
    return (
        f"PyTorch is for CUDA {torch.version.cuda} and finds no GPU, with a driver for CUDA {driver}; update the driver"
    )


def examine() -> bool:
    """Prints its findings as it goes. Says whether all is well."""
    for name, package in _PACKAGES.items():
        print(f"{name:12} {_version(package)}")
    print(f"{'Python':12} {platform.python_version()}\n{'Linker':12} {shutil.which('cc') or 'no `cc` on the PATH'}")
    import torch

    from shapescript.doctor.checks import checks_on
    from shapescript.runtime.call.entries import supported_cpus

    driver, gpus = _driver(), torch.cuda.device_count() * torch.cuda.is_available()
    print(f"{'Driver':12} {f'NVIDIA, for CUDA {driver}' if driver else 'none for an NVIDIA GPU'}")
    problems = [_why_no_gpu(driver)] if driver and not gpus else []
    devices = {"cpu": f"{supported_cpus()[0]}, {torch.get_num_threads()} threads"}
    for i in range(gpus):
        devices[f"cuda:{i}"] = "{}, sm_{}{}".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
    torch.manual_seed(0)
    for device, description in devices.items():
        print(f"\n{device} ({description})")
        for title, check in checks_on(device):
            try:
                check()
            except Exception as error:  # Whatever goes wrong here is a finding.
                problems.append(f"on {device}, {title}: {type(error).__name__}: {error}")
                print(f"  FAILED  {title}", flush=True)
            else:
                print(f"  ok      {title}", flush=True)
    print("\n" + "\n".join([f"problem: {problem}" for problem in problems] or ["All is well."]))
    return not problems
