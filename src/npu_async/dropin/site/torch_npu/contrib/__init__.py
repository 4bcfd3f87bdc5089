"""Importing `transfer_to_npu` from here applies it."""
