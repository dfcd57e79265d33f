"""Makes a Windows under Wine, with Python and with Intel's OpenCL runtime for CPUs."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import PurePosixPath

from tests import conda

PYTHON = "3.12"
# Its output goes through a pipe, because Python cannot start under Wine if that is a file of the host's.
WINE = ["bash", "-c", 'wine "$@" > >(cat) 2>&1', "wine"]
_VENDORS = r"HKLM\SOFTWARE\Khronos\OpenCL\Vendors"


def download(folder, *packages):
    """Fetch Windows' wheels with this machine's pip, which knows where its packages come from."""
    for_windows = ["--platform", "win_amd64", "--python-version", PYTHON, "--only-binary=:all:"]
    command = [sys.executable, "-m", "pip", "download", "-q", "-d", folder, *for_windows, *packages]
    subprocess.run(command, check=True)


class Wine:
    def __init__(self, prefix):
        self.prefix = prefix
        self.drive = prefix / "drive_c"
        self.python_home = self.drive / "Python"
        # It exists only during a run, or a tool that searches the clone would search the whole machine.
        self._link_to_root = prefix / "dosdevices" / "z:"

    def environ(self):
        return os.environ | {
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": "-all",
            "WINEPATH": r"C:\Intel",
            # No .NET, no browser and no debugger's window. NumPy crashes on Wine's own C runtime, and
            # Wine's own OpenCL loader is too old for PyOpenCL.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase,opencl=n,b",
        }

    def run(self, *command):
        subprocess.run([*WINE, *command], env=self.environ(), check=True)

    def start(self):
        """Wine's own services start now, so that they hold no later command's pipe open."""
        self.prefix.mkdir(parents=True, exist_ok=True)
        quietly = {"env": self.environ(), "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(["wineserver", "--persistent"], **quietly, check=False)  # It may be running already.
        if self._link_to_root.parent.exists() and not self._link_to_root.exists():
            self._link_to_root.symlink_to("/")
        subprocess.run(["wineboot"], **quietly, check=True)

    def set_up(self):
        self.run("winecfg", "-v", "win10")
        self._install_python()
        self._install_opencl()

    def stop(self):
        """End the programs that are left, and save the registry."""
        subprocess.run(["wineserver", "--kill"], env=self.environ(), check=False)
        self._link_to_root.unlink(missing_ok=True)

    def _install_python(self):
        conda.create(self.python_home, f"python={PYTHON}", platform="win-64")
        shutil.rmtree(self.python_home / "lib", ignore_errors=True)  # To Windows it is the same as "Lib".
        (self.python_home / "DLLs" / "_wmi.pyd").unlink()  # It crashes Wine, and Python does without it.

    def _install_opencl(self):
        folder = self.drive / "Intel"
        download(folder, "intel-opencl-rt", "intel-cmplr-lib-rt")
        for wheel in list(folder.glob("*.whl")):
            with zipfile.ZipFile(wheel) as archive:
                for name in map(PurePosixPath, archive.namelist()):
                    if name.parent.match("Library/bin"):
                        (folder / name.name).write_bytes(archive.read(str(name)))
            wheel.unlink()
        # As a graphics driver's installer does.
        loader = self.drive / "windows" / "system32" / "opencl.dll"
        loader.unlink(missing_ok=True)
        shutil.copy(folder / "OpenCL.dll", loader)
        self.run("reg", "add", _VENDORS, "/v", r"C:\Intel\intelocl64.dll", "/t", "REG_DWORD", "/d", "0", "/f")
