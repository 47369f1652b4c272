"""The version, which the build and the command line read."""

__version__ = "0.1.0"
