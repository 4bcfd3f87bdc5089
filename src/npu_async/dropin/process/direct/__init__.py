"""Lets the ranks of one machine meet for a healthy collective without the coordinator."""
