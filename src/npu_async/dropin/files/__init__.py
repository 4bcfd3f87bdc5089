"""Keeps a job that runs by shapes off the user's files, by giving it a private view of them."""
