"""Which device a command uses. The host asks nvidia-smi, since it has no torch."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from runner.contract.errors import InputError, ResourceError
from runner.contract.messages import Device

CUDA_13_DRIVER = 580


@dataclass(frozen=True)
class Hardware:
    kind: Device
    name: str
    uuid: str | None = None
    memory: int | None = None
    driver: str | None = None


def list_gpus() -> list[Hardware]:
    """The NVIDIA GPUs that this process may use, in the order of CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = [
        "nvidia-smi",
        "--query-gpu=name,uuid,memory.total,driver_version",
        "--format=csv,noheader,nounits",
    ]
    remedy = "Repair the NVIDIA driver, or pass --device cpu."
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise ResourceError("nvidia-smi does not answer.", remedy) from None
    if answer.returncode:
        raise ResourceError(f"nvidia-smi failed: {(answer.stdout + answer.stderr).strip()}", remedy)
    gpus = [
        Hardware("cuda", name, uuid, int(mebibytes) << 20 if mebibytes.isdigit() else None, driver)
        for name, uuid, mebibytes, driver in (line.rsplit(", ", 3) for line in answer.stdout.splitlines())
    ]
    if visible is None or not gpus:
        return gpus
    chosen = []
    for wanted in map(str.strip, visible.split(",")):
        if wanted.startswith("MIG-"):
            chosen.append(Hardware("cuda", f"{gpus[0].name} (MIG)", wanted, None, gpus[0].driver))
        chosen += [gpu for i, gpu in enumerate(gpus) if wanted == str(i) or _has_uuid(gpu, wanted)]
    return chosen


def _has_uuid(gpu: Hardware, prefix: str) -> bool:
    return prefix.startswith("GPU-") and str(gpu.uuid).startswith(prefix)


def choose_device(asked: str, *, apple_gpu_reachable: bool) -> Hardware:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", asked):
        raise InputError(f"--device {asked!r} is unknown.", "Use auto, cpu, cuda, cuda:N or mps.")
    has_apple_gpu = apple_gpu_reachable and sys.platform == "darwin" and platform.machine() == "arm64"
    if asked == "mps" and not has_apple_gpu:
        raise ResourceError("mps needs Apple silicon and the local backend.", "Pass --device cpu.")
    if asked in ("auto", "mps") and has_apple_gpu:
        return Hardware("mps", "Apple GPU")
    gpus = [] if asked == "cpu" else list_gpus()
    index = int(asked.partition(":")[2] or 0)
    if index < len(gpus):
        return gpus[index]
    if asked.startswith("cuda"):
        raise ResourceError(
            f"--device {asked} was asked for, but this machine shows {len(gpus)} NVIDIA GPUs.",
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu.",
        )
    return Hardware("cpu", _processor_name())


def check_driver(hardware: Hardware) -> None:
    """Refuse a driver that the locked torch cannot use, before 3 GB are downloaded for nothing."""
    if hardware.driver and int(hardware.driver.split(".")[0]) < CUDA_13_DRIVER:
        raise ResourceError(
            f"The locked torch needs a CUDA 13 driver ({CUDA_13_DRIVER} or later); this one is {hardware.driver}.",
            "Update the driver, or pass --torch-backend cu126 for an older CUDA build of the same torch.",
        )


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
