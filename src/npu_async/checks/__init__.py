"""Observers that judge a program from its events, and change nothing."""
