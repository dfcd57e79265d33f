"""Takes programs and libraries from Debian's packages."""

import subprocess


def install(*packages):
    """Install those that are missing, which needs root if there are any."""
    satisfy = ["apt-get", "satisfy", "-qq", "-y", "--no-install-recommends", *packages]
    subprocess.run(["apt-get", "update", "-qq"], check=False)  # Without root, the present lists must do.
    if b"Inst " in subprocess.check_output([*satisfy, "--simulate"]):
        subprocess.run(satisfy, check=True, stdout=subprocess.DEVNULL)


def unpack(package, prefix):
    """Unpack a package under `prefix`, and install what it depends on.

    The package itself is not installed, because a driver would add a platform for every program on the
    machine.
    """
    prefix.mkdir(parents=True, exist_ok=True)
    subprocess.run(["apt-get", "update", "-qq"], check=False)
    subprocess.run(["apt-get", "download", "-qq", package], cwd=prefix, check=True)
    archive = max(prefix.glob(f"{package}_*.deb"))
    install(subprocess.check_output(["dpkg-deb", "-f", archive, "Depends"], text=True).strip())
    subprocess.run(["dpkg-deb", "-x", archive, prefix], check=True)
