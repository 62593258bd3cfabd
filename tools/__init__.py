"""The `qwen-fast` command, and the seeded models and servers that it and the tests run on."""
