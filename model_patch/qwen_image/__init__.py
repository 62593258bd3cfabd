"""The 20B family, whose text and image have their own weights. ComfyUI keeps its loop, and we replace the block."""
