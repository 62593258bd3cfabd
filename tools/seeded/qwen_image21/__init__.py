"""A seeded stand-in for ComfyUI's Qwen-Image 2.1, and its twin in diffusers. These modules need a started ComfyUI."""
