"""Which code a run was made with."""

import platform
import subprocess
import tarfile
from importlib.metadata import version
from pathlib import Path

_PACKAGES = ("litpost", "torch", "lightning", "transformers", "peft")


def code_versions() -> dict[str, str | bool]:
    """Of the packages, and the commit of the working directory if that is in a git repository."""
    found: dict[str, str | bool] = {f"versions.{name}": version(name) for name in _PACKAGES}
    found["versions.python"] = platform.python_version()
    if commit := _git("rev-parse", "HEAD").decode().strip():
        found |= {
            "git.commit": commit,
            "git.has_changes": bool(_git("status", "--porcelain", "--untracked-files=no")),
        }
    return found


def write_code(folder: Path) -> None:
    """The files under the working directory that git tracks, and their changes since the last commit."""
    (folder / "changes.diff").write_bytes(_git("diff", "HEAD", "--relative"))
    with tarfile.open(folder / "code.tar.gz", "w:gz") as archive:
        for name in _git("ls-files", "-z").decode(errors="surrogateescape").split("\0"):
            if name and Path(name).is_file():
                archive.add(name)


def _git(*arguments: str) -> bytes:
    try:
        return subprocess.run(
            ["git", "--no-optional-locks", *arguments], capture_output=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return b""
