"""The HTTP server: health check, metrics and status page. It reads only committed state."""
