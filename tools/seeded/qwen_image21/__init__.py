"""Seeded Qwen-Image 2.1 weights and files. These modules need a started ComfyUI."""
