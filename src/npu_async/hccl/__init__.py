"""Communicators, collectives, process groups and their watchdogs."""
