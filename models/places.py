"""Finding a file that a run recorded, after its project has moved."""

from pathlib import Path, PureWindowsPath


def places_now(recorded: Path, checkpoint: Path) -> list[Path]:
    """The recorded path if it exists, then its longest endings found above the checkpoint or in this folder."""
    parts = PureWindowsPath(recorded).parts  # which reads both systems' separators
    bases = [*checkpoint.resolve().parents, Path.cwd()]
    moved = [base.joinpath(*parts[start:]) for start in range(1, len(parts)) for base in bases]
    return [place for place in dict.fromkeys([recorded, *moved]) if _exists(place)]


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # someone else's home folder
        return False
