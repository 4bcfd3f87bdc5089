"""Says who holds a device's memory. It observes the allocator, and changes nothing."""
