"""`qwen-fast bench`: any API workflow in stock and in each mode, node by node, up to the saved file."""
