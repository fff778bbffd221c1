"""Finding programs, and installing those that are missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "target" / "tools"
WEIRGATE = os.path.abspath(os.environ.get("WEIRGATE", ROOT / "target" / "debug" / "weirgate"))


def release_build() -> Path:
    """The binary to measure: $WEIRGATE, or else a fresh release build."""
    if "WEIRGATE" in os.environ:
        return Path(WEIRGATE)
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    return ROOT / "target" / "release" / "weirgate"


def install(*words: str) -> str:
    return subprocess.check_output([ROOT / "scripts" / "install", *words], text=True).strip()


def from_apt(program: str, package: str) -> str:
    path = os.environ["PATH"] + ":/usr/sbin"
    if not shutil.which(program, path=path):
        install("apt", package)
    return shutil.which(program, path=path) or program


def from_conda(program: str, package: str) -> str:
    return f"{install('conda', package)}/{program}"


def from_redis(program: str) -> str:
    """One of the programs of Redis 8.8."""
    return f"{install('redis')}/{program}"


def from_pip(name: str, *packages: str) -> Path:
    """Makes the packages importable, from a folder of their own."""
    folder = TOOLS / f"{name}-{sys.implementation.cache_tag}"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, *packages], check=True)
    sys.path.insert(0, str(folder))
    return folder
