"""The fast text encoder. ComfyUI keeps its loops over the decoder and the vision tower, and we replace the block."""
