"""Everything that knows ComfyUI's internals."""
