"""Operations in PyTorch and Triton. Nothing here knows ComfyUI."""
