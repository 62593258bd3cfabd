"""`qwen-fast serve`. Routing, queueing, health checks and scaling are Ray Serve's."""
