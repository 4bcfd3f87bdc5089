"""Environment variables, chip profiles and limits, read into frozen values."""
