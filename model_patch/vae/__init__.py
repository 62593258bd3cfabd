"""Qwen Fast VAE: ComfyUI's video VAE as a 2-D network for still pictures, and a memory of what it has encoded."""
