"""Stand-ins for the remote services, on 127.0.0.1. The real client libraries talk to them."""
