"""A private ComfyUI server for the commands and the tests: its process, workflows and helper nodes."""

from .process import Server

__all__ = ["Server"]
