"""What goes wrong and when. The runtime applies it."""
