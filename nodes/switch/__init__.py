"""The setting `QwenFast.Mode`, which speeds up a prompt by inserting nodes into it."""
