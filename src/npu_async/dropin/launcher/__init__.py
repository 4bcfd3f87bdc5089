"""Starts a program's processes, and sees to it that none outlives the job."""
