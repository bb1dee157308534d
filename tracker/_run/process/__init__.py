"""What an open run holds in its process: signal handlers, the lock, a thread, the follower."""
