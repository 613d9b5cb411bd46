"""What a timing depends on beyond the code: the machine, its clock and power, and the versions."""

import dataclasses
import os
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from cpukernels.runtime.machine import machine

_PACKAGES = ("cpukernels", "numba", "llvmlite", "numpy", "scipy", "torch", "onnxruntime", "cv2")
# These hold us or a peer to another instruction set than the machine's.
_STEERING = (
    "NUMBA_CPU_NAME",
    "NUMBA_CPU_FEATURES",
    "OPENBLAS_CORETYPE",
    "NPY_DISABLE_CPU_FEATURES",
    "MKL_ENABLE_INSTRUCTIONS",
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
)
_LINUX_POWER = {
    "governor": "sys/devices/system/cpu/cpu0/cpufreq/scaling_governor",
    "preference": "sys/devices/system/cpu/cpu0/cpufreq/energy_performance_preference",
    "profile": "sys/firmware/acpi/platform_profile",
}


def _printed(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        finished = subprocess.run(command, capture_output=True, timeout=5, check=True)
        return finished.stdout.decode(errors="replace").strip()
    return ""


def processor_name() -> str:
    """The processor as its maker calls it, where the system tells."""
    if sys.platform == "darwin":
        return _printed("sysctl", "-n", "machdep.cpu.brand_string")
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def clock_mhz() -> float | None:
    """The mean over the cores, where the system tells."""
    with suppress(AttributeError, OSError, RuntimeError):  # psutil has no one way to decline
        frequency = psutil.cpu_freq()
        if frequency is not None:
            return round(frequency.current) or None
    return None


def power_mode(root: Path = Path("/")) -> dict[str, str]:
    """The power settings, as far as the system tells them."""
    mode = {}
    with suppress(AttributeError, OSError):
        if (battery := psutil.sensors_battery()) and battery.power_plugged is not None:
            mode["source"] = "mains" if battery.power_plugged else "battery"
    for name, path in _LINUX_POWER.items():
        with suppress(OSError):
            mode[name] = (root / path).read_text().strip()
    if sys.platform == "darwin":
        settings = (line.split() for line in _printed("pmset", "-g").splitlines())
        mode |= {each[0]: each[-1] for each in settings if each and each[0].endswith("powermode")}
    if sys.platform == "win32" and (scheme := _printed("powercfg", "/getactivescheme")):
        mode["scheme"] = scheme.partition("(")[2].removesuffix(")")
    return mode


def accelerate_is_unlimited(threads: int) -> bool:
    """Whether NumPy's BLAS is Apple's, which threadpoolctl cannot hold to so many threads."""
    built_with: Any = np.show_config(mode="dicts")["Build Dependencies"]
    limit = os.environ.get("VECLIB_MAXIMUM_THREADS", "").strip()
    is_held = threads >= machine().cores or limit == str(threads)
    return built_with["blas"]["name"].lower() == "accelerate" and not is_held


def conditions() -> dict[str, Any]:
    """The machine and the versions, as plain data.

    A peer has a version here once it has been imported.
    """
    modules = {name: sys.modules[name] for name in _PACKAGES if sys.modules.get(name)}
    return {
        "machine": {
            "name": processor_name(),
            **dataclasses.asdict(machine()),
            "memory": psutil.virtual_memory().total,
            "system": f"{platform.system()} {platform.machine()}",
            "mhz": clock_mhz(),
            "power": power_mode(),
        },
        "versions": {"python": platform.python_version()}
        | {name: str(module.__version__) for name, module in modules.items()},
        "environment": {name: os.environ[name] for name in _STEERING if name in os.environ},
    }


def pairs(mapping: dict[str, Any], between: str = " ") -> str:
    """A flat mapping on one line."""
    return ", ".join(f"{key}{between}{value}" for key, value in mapping.items())


def summary(known: dict[str, Any]) -> list[str]:
    """`conditions` in a few lines."""
    cpu = known["machine"]
    clock = f"{cpu['mhz']} MHz" if cpu["mhz"] else ""
    parts = cpu["name"] or cpu["cpu"], cpu["isa"], clock, pairs(cpu["power"])
    steering = pairs(known["environment"], "=")
    lines = [", ".join(filter(None, parts)), pairs(known["versions"])]
    return lines + [f"The instruction set is steered by {steering}"] * bool(steering)
