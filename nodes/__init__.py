"""Node schemas, and one call each into `model_patch`.

A node imports `model_patch` (other than its settings) only when it runs. Start-up then touches neither Triton nor
CUDA, and the nodes still load in a ComfyUI that has dropped an internal which `model_patch` uses.
"""

CATEGORY = "Qwen Fast"
