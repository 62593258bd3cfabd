"""Qwen Speed Compare: one seed through stock and the other modes."""
