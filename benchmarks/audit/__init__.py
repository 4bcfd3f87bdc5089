"""Compares the emulator's tables with checkouts of upstream."""
