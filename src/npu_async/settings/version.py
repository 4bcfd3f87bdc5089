"""The package's version. The build reads it from here, and every log records it."""

VERSION = "0.2.0"
