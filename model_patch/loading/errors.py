"""How the loader says that it cannot load a model."""

from pathlib import Path

DOWNLOAD_AGAIN = "Download it again."


class CheckpointError(ValueError):
    """A model cannot be loaded. On a laptop the editor shows only a message's first words, so the cause leads."""

    def __init__(self, file: Path, cause: str) -> None:
        super().__init__(f"{cause}\nFile: {file.name}\nFolder: {file.parent}")
        self.cause = cause


def abridged(names: list[str], limit: int = 3) -> str:
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
