"""`qwen-fast bench-example`: the example workflows, from prompt text to picture."""
