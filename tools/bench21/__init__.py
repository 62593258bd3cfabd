"""`qwen-fast bench-2.1`: a step of Qwen-Image 2.1, against diffusers."""
