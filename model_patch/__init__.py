"""Everything between the nodes and the kernels. docs/architecture.md follows a prompt through these folders."""
