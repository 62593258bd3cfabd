"""What every model family runs on."""
