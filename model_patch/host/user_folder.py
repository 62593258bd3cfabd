"""Where we keep what outlives ComfyUI's process."""

from pathlib import Path

import folder_paths


def our_folder() -> Path:
    """In ComfyUI's user folder, which updates leave alone. It may not exist yet."""
    return Path(folder_paths.get_user_directory(), "qwen_fast")
