"""`qwen-fast soak`: many varied prompts through one server."""
