"""Qwen-Image 2.1, which has one stream. We replace the whole loop, since the prefix cache is part of it."""
