"""What we know of ComfyUI. No other code reads its private attributes, or patches it for a while."""
