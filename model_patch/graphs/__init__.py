"""CUDA graphs: the buffers that they may point at, how one is recorded, and the store that replays them."""
