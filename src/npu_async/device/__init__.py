"""One device: task queue, streams, allocator, and the host thread that calls them."""
