"""Takes programs from conda-forge."""

import shutil
import subprocess


def create(prefix, *packages, platform=None):
    """Install packages under `prefix`, for this machine or for another platform such as "win-64"."""
    conda = shutil.which("micromamba") or shutil.which("mamba") or "conda"
    command = [conda, "create", "-q", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge"]
    options = ["--platform", platform] if platform else []
    subprocess.run([*command, *options, *packages], check=True, stdout=subprocess.DEVNULL)
