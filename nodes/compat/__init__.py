"""Keeps the nodes working in a ComfyUI that lacks the V3 node API, or something that the fast path needs."""
