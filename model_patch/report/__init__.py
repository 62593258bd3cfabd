"""What ran, what fell back and why."""
