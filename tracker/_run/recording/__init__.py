"""The path of an event from the call that records it to the log and the callbacks."""
