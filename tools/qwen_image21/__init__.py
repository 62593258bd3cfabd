"""A seeded stand-in for ComfyUI's Qwen-Image 2.1, its twin in diffusers, and their benchmark.

Nothing is imported here: `bench` has to load before torch does, and the other modules need a started host.
"""
