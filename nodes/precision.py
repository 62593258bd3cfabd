"""The `precision` input of the text encoder's node and the VAE's."""

from comfy_api.latest import io

PRECISIONS = ("exact", "fast")


def precision_input(tooltip: str) -> io.Input:
    return io.Combo.Input("precision", options=list(PRECISIONS), default="fast", optional=True, tooltip=tooltip)


def check_precision(precision: str) -> None:
    """ComfyUI does not validate a value that comes over a link."""
    if precision not in PRECISIONS:
        raise ValueError(f"Qwen Fast has no precision {precision!r}. Choose one of: {', '.join(PRECISIONS)}.")
