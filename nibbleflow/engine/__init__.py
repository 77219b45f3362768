"""The inference engine: an HTTP front process, and a worker process that owns the device."""
