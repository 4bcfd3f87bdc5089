"""Processes and jobs: carries out the calls that a program can make, and applies faults."""
